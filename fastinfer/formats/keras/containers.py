"""Tells the containers apart by their content, and takes the config and the weights out of each."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import diagnosis, limits
from fastinfer.formats.architecture import Layer, Network
from fastinfer.formats.files import File, FileSource, open_file, open_inside
from fastinfer.formats.json_values import parse_json
from fastinfer.formats.keras.archive import Archive, FolderArchive, ZipArchive
from fastinfer.formats.keras.config import read_network
from fastinfer.formats.keras.hdf5 import Hdf5, is_hdf5
from fastinfer.formats.keras.releases import identify_writer, with_keras_1_backend
from fastinfer.formats.keras.weights_by_path import WeightsByPath, index_tree
from fastinfer.formats.keras.weights_by_position import WeightsByPosition, index_groups
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.stored import WeightStore
from fastinfer.formats.tensorflow.paths import find_checkpoint, find_saved_model, refuse_folder_of_models
from fastinfer.formats.writer import Writer
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record

if TYPE_CHECKING:
    from fastinfer.formats.tensorflow.program import Program

_HEAD_BYTES = 4096  # enough to recognise any container

Edit = Callable[[Any, Writer], None]


class Contents(Record):
    """What one file offers. The weights are opened on demand, since another file may replace them."""

    label: str
    config: Any = None
    weights: Callable[[Network, Writer], WeightStore] | None = None
    version: Any = None
    backend: Any = None
    archive: Archive | None = None
    hdf5: File | None = None
    path: str | Path | None = None  # as Keras's `load_weights` takes it
    # The formats of TensorFlow
    is_tensorflow: bool = False
    vocabularies: Callable[[Network], dict[Layer, bytes]] | None = None
    graph: Callable[[bool], Program] | None = None  # of TensorFlow.js: `read_graph_model`, given `is_listed`


def open_model(
    source: FileSource | Contents, weights: FileSource | None = None, edits: Sequence[Edit] = ()
) -> ModelFile:
    """Opens a model for use in a `with` block.

    `weights` completes a JSON, or replaces a file's own. `edits` change the config before it is read.
    """
    with ExitStack() as closer:
        model = source if isinstance(source, Contents) else open_contents(source, closer)
        if model.graph is not None or (model.config is None and model.vocabularies):
            raise UnsupportedError(
                f"{model.label} holds a graph and no Keras layers, so it takes no weights=."
            )
        if model.config is None:
            raise diagnosis.weights_only(model.label, str(model.path or "model.weights.h5"))
        trained = model if weights is None else open_weights(weights, closer)
        # Whether kernels are flipped depends on the backend that trained them, so the weights' comes first.
        backend = trained.backend or model.backend
        writer = identify_writer(model.config, model.version, trained.version, backend)
        for edit in edits:
            edit(model.config, writer)
        config_text = json.dumps(model.config, separators=(",", ":"))
        network = read_network(model.config, writer)
        if trained.weights is None:
            raise diagnosis.architecture_only(trained.label)
        store = trained.weights(network, writer)
        writer = with_keras_1_backend(writer, [array.name for array in store.arrays()])
        vocabularies = _vocabularies(trained.archive, lambda: store)
        if trained is not model and (own := model.weights):
            vocabularies = _vocabularies(model.archive, lambda: own(network, writer)) or vocabularies
        if read := model.vocabularies or trained.vocabularies:
            vocabularies = read(network) or vocabularies
        return ModelFile(config_text, network, writer, store, vocabularies, closer.pop_all())


def open_weights(source: FileSource, closer: ExitStack) -> Contents:
    """As for Keras, a checkpoint's prefix goes before a folder of the same name."""
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
    is_both = os.path.isdir(path) and os.path.lexists(f"{path}.index")  # noqa: PTH112 (Path's can raise)
    return _from_checkpoint(path, closer) if is_both else open_contents(source, closer)


def open_contents(source: FileSource, closer: ExitStack) -> Contents:
    if isinstance(source, str | os.PathLike):
        path = Path(source)
        if folder := find_saved_model(path):
            return _from_saved_model(folder, closer)
        if not os.path.lexists(path / "config.json"):
            if prefix := find_checkpoint(path):
                return _from_checkpoint(prefix, closer)
            if os.path.lexists(path / "model.json"):  # TensorFlow.js
                source = path / "model.json"
            elif os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
                refuse_folder_of_models(path)
        if os.path.isdir(source):  # noqa: PTH112 (Path's can raise)
            return _from_archive(FolderArchive(path, closer), closer)
    file = open_file(source, closer)
    head = file.read(0, _HEAD_BYTES)
    if head.startswith(b"PK"):
        return _from_archive(ZipArchive(file, closer), closer)
    if is_hdf5(head):
        return replace(_from_hdf5(Hdf5(file, closer)), hdf5=file, path=file.path)
    if head.decode(json.detect_encoding(head), "replace").lstrip().startswith(("{", "[", '"')):
        return _from_json(file, closer)
    raise diagnosis.not_a_model(file.label, head)


def open_hdf5(file: File, closer: ExitStack) -> Hdf5:
    head = file.read(0, _HEAD_BYTES)
    if not is_hdf5(head):
        raise diagnosis.not_a_model(file.label, head)
    return Hdf5(file, closer)


def _from_hdf5(file: Hdf5) -> Contents:
    text = file.text(file.root, "model_config")
    top = file.group(file.root, "model_weights") if file.has(file.root, "model_weights") else file.root
    layer_names = file.names(top, "layer_names")

    def weights(network: Network, writer: Writer) -> WeightStore:
        if layer_names is None:
            return WeightsByPath(index_tree([file]), network, writer)
        return WeightsByPosition(index_groups(file, top, layer_names), network, writer)

    if text is None and layer_names is None and not file.has(file.root, "vars"):
        raise ModelFileError(f"Cannot load {file.label}: it is an HDF5 file, but not one that Keras wrote.")
    return Contents(
        file.label,
        config=None if text is None else parse_json(text, f"the config in {file.label}"),
        weights=weights,
        version=file.text(file.root, "keras_version") or file.text(top, "keras_version"),
        backend=file.text(file.root, "backend") or file.text(top, "backend"),
    )


def _from_archive(archive: Archive, closer: ExitStack) -> Contents:
    def document(name: str) -> Any:
        return parse_json(archive.read_text(name), f"{name} in {archive.label}")

    def weights(network: Network, writer: Writer) -> WeightStore:
        if "model.weights.h5" in archive.names:
            file = open_hdf5(archive.open("model.weights.h5"), closer)
            return WeightsByPath(index_tree([file]), network, writer)
        if "model.weights.npz" in archive.names:
            raise ModelFileError(
                f"Cannot load {archive.label}: its weights are pickled (model.weights.npz), and a pickle can "
                "run code. Save the model again in the default format."
            )
        raise ModelFileError(f"Cannot load {archive.label}: its model.weights.h5 is missing.")

    if "config.json" not in archive.names:
        raise diagnosis.not_an_archive(archive.label, archive.names)
    metadata = document("metadata.json") if "metadata.json" in archive.names else None
    version = metadata.get("keras_version") if isinstance(metadata, dict) else None
    return Contents(archive.label, document("config.json"), weights, version, archive=archive)


def _from_json(file: File, closer: ExitStack) -> Contents:
    document = parse_json(file.read_text(), file.label)
    if isinstance(document, str):  # json.dump(model.to_json(), ...) encodes it twice
        document = parse_json(document, file.label)
    match document:
        case {"weight_map": shard_names}:
            return _from_shards(file, flatten(shard_names), closer)
        case {"modelTopology": _}:
            return _from_tfjs(document, file, closer)
        case dict():
            version, backend = document.get("keras_version"), document.get("backend")
            return Contents(file.label, document, version=version, backend=backend)
    return Contents(file.label, document)


def _from_shards(index: File, names: list[Any], closer: ExitStack) -> Contents:
    """The shards are checked at once, since Keras may be the one to read them."""
    if index.path is None:
        raise ModelFileError("Sharded weights must be given by path, for the shards lie beside the index.")
    if not all(isinstance(name, str) for name in names):
        raise ModelFileError(f"Cannot load {index.label}: its weight_map should hold file names.")
    files = (open_inside(index.path.parent, name, closer) for name in dict.fromkeys(names))
    tree = index_tree(open_hdf5(file, closer) for file in files)
    return Contents(index.label, weights=partial(WeightsByPath, tree), path=index.path)


# The readers of these formats take a while to import.


def _from_saved_model(folder: Path, closer: ExitStack) -> Contents:
    """Its config and its variables. `api/readings.py` uses its functions too."""
    from fastinfer.formats.tensorflow import keras_objects, layer_objects, saved_folder

    saved = saved_folder.SavedFolder(folder, closer)
    model = keras_objects.read_keras_model(saved)

    def vocabularies(network: Network) -> dict[Layer, bytes]:
        if model is None:
            return {}
        return keras_objects.vocabularies(
            saved, layer_objects.locate_layers(network, model.root, saved.label)
        )

    return Contents(
        saved.label,
        model and model.config,
        lambda network, _: layer_objects.checkpoint_weights(saved.checkpoint, network),
        model and model.version,
        "tensorflow",
        is_tensorflow=True,
        vocabularies=vocabularies,
    )


def _from_checkpoint(prefix: str, closer: ExitStack) -> Contents:
    from fastinfer.formats.tensorflow.checkpoint import Checkpoint
    from fastinfer.formats.tensorflow.layer_objects import checkpoint_weights

    index = Path(f"{prefix}.index")
    checkpoint = Checkpoint(index.parent, index.name.removesuffix(".index"), closer)
    return Contents(
        checkpoint.label,
        weights=lambda network, _: checkpoint_weights(checkpoint, network),
        backend="tensorflow",
        path=prefix,
        is_tensorflow=True,
    )


def _from_tfjs(document: dict[str, Any], file: File, closer: ExitStack) -> Contents:
    from fastinfer.formats import tfjs

    if tfjs.is_graph_model(document):
        return Contents(
            file.label, is_tensorflow=True, graph=partial(tfjs.read_graph_model, document, file, closer)
        )
    model = tfjs.read_layers_model(document, file, closer)
    return Contents(
        file.label,
        model.config,
        lambda network, _: model.weights(network),
        model.version,
        model.backend,
        is_tensorflow=True,
    )


def _vocabularies(archive: Archive | None, open_store: Callable[[], WeightStore]) -> dict[Layer, bytes]:
    if archive is None or not any(name.endswith("/vocabulary.txt") for name in archive.names):
        return {}
    store = open_store()
    assert isinstance(store, WeightsByPath)
    vocabularies, size = {}, 0
    for layer, path in store.paths.items():
        if (name := f"assets/{path}vocabulary.txt") in archive.names:
            vocabularies[layer] = archive.read_text(name)
            size += len(vocabularies[layer])
            limits.enforce("MAX_TEXT_BYTES", size, "The size of the vocabularies")
    return vocabularies
