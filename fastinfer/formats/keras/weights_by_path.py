"""The weights of a .keras or .weights.h5 file: `<layer's path>/vars/0`, `.../vars/1` and so on."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import field

from fastinfer.errors import ModelFileError
from fastinfer.formats.architecture import Layer, Needs, Network, WeightSpec
from fastinfer.formats.keras.hdf5 import Hdf5
from fastinfer.formats.keras.layer_paths import CONTAINERS, locate_layers
from fastinfer.formats.stored import (
    TALLYING_CLASSES,
    Binding,
    Found,
    StoredArray,
    bind_layer,
    left_over_error,
)
from fastinfer.formats.weight_order import trainable_first
from fastinfer.formats.writer import Writer
from fastinfer.util.record import Record

# Parts of a layer whose variables are no weights, or repeat the layer's own.
_IGNORED_FOLDERS = {"seed_generator", "generator", "metrics", "lookup_layer"}


class Tree(Record, frozen=False):
    """What the file, or all its shards, hold. Every path ends in "/", except the root's, which is empty."""

    groups: set[str] = field(default_factory=lambda: {""})
    variables: dict[str, list[StoredArray]] = field(default_factory=dict)


def index_tree(files: Iterable[Hdf5]) -> Tree:
    tree = Tree()
    found: defaultdict[str, dict[str, StoredArray]] = defaultdict(dict)
    for file in files:
        for path, array in file.walk(skip="optimizer"):
            parts = path.split("/")
            if array is None:  # a name with backslashes stands for several levels at once
                tree.groups.update("/".join(parts[: i + 1]) + "/" for i in range(len(parts)))
            elif parts[-2:-1] == ["vars"]:
                owner = "".join(f"{part}/" for part in parts[:-2])
                if found[owner].setdefault(parts[-1], array) is not array:
                    raise ModelFileError(f"Cannot load {file.label}: the weight {path!r} is stored twice.")
    for owner, arrays in found.items():
        # Shorter names first puts "2" before "10", and both before the few variables that have real names.
        tree.variables[owner] = [arrays[key] for key in sorted(arrays, key=lambda key: (len(key), key))]
    return tree


class WeightsByPath:
    def __init__(self, tree: Tree, network: Network, writer: Writer) -> None:
        self.paths = locate_layers(network, tree.groups, writer)
        # For each layer, the arrays in each of its built-in sub-layers; under "", its own.
        self._folders: dict[Layer, dict[str, list[StoredArray]]] = {layer: {} for layer in self.paths}
        owners = {path: layer for layer, path in self.paths.items()}
        for path, arrays in sorted(tree.variables.items()):
            owner_path, parts = path, list[str]()
            while owner_path not in owners:
                parent, slash, part = owner_path[:-1].rpartition("/")
                owner_path, parts = parent + slash, [part, *parts]
            layer = owners[owner_path]
            if layer.class_name == "SpectralNormalization" and not parts:
                arrays = arrays[-1:]  # its own vector, which follows a copy of the wrapped kernel
            if _holds_weights(layer, parts):
                self._folders[layer].setdefault(_folder_name(parts), []).extend(arrays)

    def arrays(self) -> list[StoredArray]:
        return [array for folders in self._folders.values() for found in folders.values() for array in found]

    def found_for(self, layer: Layer) -> list[Found]:
        return [x.found_in(folder) for folder, arrays in self._folders.get(layer, {}).items() for x in arrays]

    def forget(self, layers: Collection[Layer]) -> None:
        self._folders = {layer: folders for layer, folders in self._folders.items() if layer not in layers}

    def bind(self, needs: Mapping[Layer, Needs]) -> list[Binding]:
        return [self._bind(layer, needs.get(layer, Needs())) for layer in self._folders]

    def _bind(self, layer: Layer, needs: Needs) -> Binding:
        wanted: dict[str, list[WeightSpec]] = {} if needs.weights else {"": []}
        for spec in needs.weights:
            wanted.setdefault(_folder_name(spec.folder.split("/")), []).append(spec)
        folders = self._folders[layer]
        specs = [spec for group in wanted.values() for spec in trainable_first(group)]
        arrays = [array for folder in wanted for array in folders.get(folder, [])]
        binding = bind_layer(layer, needs, specs, arrays)
        for folder, unused in folders.items():
            if folder not in wanted:
                raise left_over_error(unused[0], layer)
        return binding


def _folder_name(parts: list[str]) -> str:
    """Sub-layers were private attributes in some releases, and public ones in others."""
    return "/".join(part.lstrip("_") for part in parts)


def _holds_weights(layer: Layer, parts: list[str]) -> bool:
    if isinstance(layer, Network):  # besides its layers, a model has only the state of its training
        return bool(parts) and parts[0] in CONTAINERS
    is_ignored = any(part.lstrip("_") in _IGNORED_FOLDERS for part in parts)
    return not is_ignored and layer.class_name not in TALLYING_CLASSES
