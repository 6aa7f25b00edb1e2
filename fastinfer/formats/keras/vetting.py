"""Makes a file safe to hand to Keras's own loader, which would import modules and run bytecode for it."""

from __future__ import annotations

import builtins
import json
import shutil
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.keras.containers import Contents, open_hdf5
from fastinfer.formats.keras.namesakes import is_keras_module
from fastinfer.formats.keras.releases import dicts_in
from fastinfer.formats.keras.settings import ACTIVATION_KEYS, function_name
from fastinfer.formats.keras.weights_by_path import index_tree

STAND_IN = "fastinfer>Lambda"  # the class that takes the place of a Lambda layer's bytecode

_LOADING_MORE = ("FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper")
_FUNCTION_MODULES = ("activations", "initializers", "losses", "metrics", "ops", "regularizers")


def entries_in(document: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Each serialised object, with the name under which Keras looks for it among the custom objects."""
    for entry in dicts_in(document):
        match entry:
            case {"class_name": "function", "config": str(name)}:
                yield entry, name
            case {"class_name": str(), "registered_name": str(name)} | {"class_name": str(name)}:
                yield entry, name


def look_up(name: str, known: Mapping[str, Any]) -> Any:
    return known.get(name) or known.get(name.rpartition(">")[2])


def vet(document: Any, known: Mapping[str, Any]) -> dict[str, Any]:
    """Puts stand-ins for bytecode into `document`. Gives the custom objects under the names that it uses."""
    document.pop("compile_config", None)
    for entry, _ in list(entries_in(document)):
        if not isinstance(config := entry.get("config"), dict):
            continue
        if entry["class_name"] == "Lambda" and not _is_given(config, known):
            kept = {key: config[key] for key in ("name", "batch_input_shape") if key in config}
            entry |= {"class_name": STAND_IN, "config": kept | {"stands_for": json.dumps(config)}}
            entry |= {"module": None, "registered_name": STAND_IN} if "module" in entry else {}
        for key in ACTIVATION_KEYS if "module" not in entry else ():
            match config.get(key):  # tf-keras writes this into HDF5 files, but reads only the bare name
                case {"class_name": "function", "config": str(name)} if name in known:
                    config[key] = name
    objects, unknown = dict(known), []
    for entry, name in entries_in(document):
        _refuse_code(entry)
        if name != STAND_IN and not _is_keras_own(entry, name):
            objects[name] = look_up(name, known)
            is_sought = entry["class_name"] == "function" or entry.get("registered_name", name) == name
            unknown += [] if is_sought and objects[name] is not None else [name]
    if unknown:
        raise UnsupportedError(
            f"The file also names {sorted(set(unknown))}, and fastinfer imports nothing for a file. "
            "Pass each class or function in custom_objects, or import the module that registers it."
        )
    return objects


def _is_given(config: Mapping[str, Any], known: Mapping[str, Any]) -> bool:
    """Whether a Lambda layer holds no bytecode, and its function is one of the user's."""
    has_bytecode = any(config.get(f"{key}_type") == "lambda" for key in ("output_shape", "mask"))
    has_bytecode |= any(entry["class_name"] == "__lambda__" for entry, _ in entries_in(config))
    return not has_bytecode and look_up(function_name(config) or "", known) is not None


def _refuse_code(entry: Mapping[str, Any]) -> None:
    name, config = entry["class_name"], entry.get("config")
    if name == "__lambda__":
        raise UnsupportedError(
            "The file holds a Python lambda as bytecode outside a Lambda layer, which fastinfer never runs. "
            "If you trust the file, load it with Keras and use fastinfer.from_keras."
        )
    if name in _LOADING_MORE or (isinstance(config, dict) and isinstance(config.get("vocabulary"), str)):
        raise UnsupportedError(
            f"The file has a {name} that reads more files or code. If you trust the file, load it with "
            "Keras and use fastinfer.from_keras."
        )


def _is_keras_own(entry: Mapping[str, Any], name: str) -> bool:
    """Whether Keras finds it without a custom object, and without importing anything."""
    module = entry.get("module")
    if not module:
        return ">" not in name
    if module == "builtins":  # where Keras files its own functions that it has no module for
        return entry["class_name"] == "function" and ">" not in name and not hasattr(builtins, name)
    if not isinstance(module, str) or not (module in sys.modules or f"tf_{module}" in sys.modules):
        return False
    if entry["class_name"] == "function":
        is_library = is_keras_module(module) or module.startswith("tensorflow.python.ops.")
        return is_library and not set(_FUNCTION_MODULES).isdisjoint(module.split("."))
    return is_keras_module(module)


def checked_copy(contents: Contents, folder: Path, closer: ExitStack) -> Path:
    """A file for Keras with the present config of `contents`, and weights that refer to no other file."""
    text = json.dumps(contents.config)
    if contents.hdf5 is not None:
        index_tree([open_hdf5(contents.hdf5, closer)])
        with (path := folder / "model.h5").open("wb") as target:
            contents.hdf5.stream.seek(0)
            shutil.copyfileobj(contents.hdf5.stream, target)
        if contents.config is not None:
            with h5py.File(path, "r+") as file:
                file.attrs["model_config"] = text
        return path
    if (archive := contents.archive) is None or "model.weights.h5" not in archive.names:
        raise ModelFileError(f"Cannot load {contents.label} with classes: it has no weights in HDF5.")
    with zipfile.ZipFile(path := folder / "model.keras", "w") as copy:
        copy.writestr("config.json", text)
        for name in archive.names:
            is_asset = name.startswith("assets/") and not name.endswith("/") and ".." not in name.split("/")
            if name in ("metadata.json", "model.weights.h5") or is_asset:
                member = archive.open(name)
                if name.endswith(".h5"):
                    index_tree([open_hdf5(member, closer)])
                with copy.open(name, "w", force_zip64=True) as target:
                    member.stream.seek(0)
                    shutil.copyfileobj(member.stream, target)
    return path
