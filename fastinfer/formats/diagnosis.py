"""Says what a file is when it is not a Keras model, and what to do about it."""

from collections.abc import Iterable

from fastinfer.errors import ModelFileError

_LOAD_THE_ORIGINAL = "Load the .keras or .h5 file that it was converted from."
DOWNLOAD_AGAIN = "If it was downloaded or copied, fetch it again and compare the sizes."


def not_a_model(label: str, head: bytes) -> ModelFileError:
    """The error for a file that starts with `head`, which is that of no Keras container."""
    return ModelFileError(f"Cannot load {label}: {_diagnose(head)}")


def _diagnose(head: bytes) -> str:
    text = head.lstrip().lower()
    if not head:
        return f"it is empty. {DOWNLOAD_AGAIN}"
    if text.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer that stands in for the real file. Run `git lfs pull` to fetch that."
    if text.startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "it is an HTML or XML page. Download the file itself (the raw link), not the page about it."
    if head[4:8] == b"TFL3":
        return f"it is a TensorFlow Lite (.tflite) model. {_LOAD_THE_ORIGINAL}"
    # Both are protocol buffers that open with a version number. ONNX goes on with a name or its graph.
    if head.startswith(b"\x08\x01\x12"):
        return "it is the graph of a SavedModel. Give the path of the folder in which it is saved_model.pb."
    if head.startswith(b"\x08") and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a"):
        return f"it looks like an ONNX model. {_LOAD_THE_ORIGINAL}"
    if head.startswith((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return "it is a Python pickle, which can run code and is never read. Save with model.save() instead."
    if head.startswith(b"\x1f\x8b"):
        return "it is compressed with gzip. Unpack it first."
    if text.startswith((b"backend:", b"class_name:")):
        return "it is an architecture in YAML. Write it with model.to_json() instead."
    return (
        f"it is not a .keras archive, an HDF5 file or an architecture in JSON (it starts with {head[:16]!r})."
    )


def not_an_archive(label: str, names: Iterable[str]) -> ModelFileError:
    """The error for a folder or zip file that holds `names`, but no config.json."""
    if any(name.endswith(("saved_model.pb", "saved_model.pbtxt")) for name in names):
        return ModelFileError(f"Cannot load {label}: it holds a SavedModel. Unpack it, and load that folder.")
    return ModelFileError(
        f"Cannot load {label}: it holds no config.json, so it is not a .keras model. "
        "If the model is one of the files in it, load that file."
    )


def weights_only(label: str, path: str) -> ModelFileError:
    return ModelFileError(
        f"Cannot load {label}: it holds only weights, as model.save_weights() writes them, and no "
        "architecture. If you have that from model.to_json(), use load('model.json', weights=...). "
        "Or build the model in Keras, and then:\n"
        f"    model.load_weights({path!r})\n"
        "    fast = fastinfer.from_keras(model)"
    )


def architecture_only(label: str) -> ModelFileError:
    return ModelFileError(
        f"Cannot load {label}: it holds only an architecture. "
        "Name the file of its weights too: load('model.json', weights='model.weights.h5')."
    )
