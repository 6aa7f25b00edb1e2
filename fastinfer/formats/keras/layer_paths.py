"""Where a .keras file keeps each layer: under a path made of class names, never of layer names.

    layers/dense    layers/dense_1    layers/functional/layers/bidirectional/forward_layer

A layer that several models share is stored only where it is first met, though each config repeats it.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection

from fastinfer.formats.architecture import Layer, Network
from fastinfer.formats.extent import measure
from fastinfer.formats.writer import Writer

# The attribute through which Keras found the layers of a model or a Pipeline varied between releases.
CONTAINERS = ("layers", "_layer_checkpoint_dependencies", "_layers", "_pipeline_layers")
_WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_NUMBERED = re.compile(r"(.*)_(\d{1,9})")


def locate_layers(network: Network, groups: Collection[str], writer: Writer) -> dict[Layer, str]:
    """The path of each layer, ending in "/". Copies of a shared layer in `network` become one object."""
    locator = _Locator(groups, writer)
    locator.visit(network, "")
    measure(network, {})  # an original may be larger than the copy that it replaced
    return locator.paths


def _slug(layer: Layer) -> str:
    if isinstance(layer, Network):
        return "sequential" if layer.class_name == "Sequential" else "functional"
    if layer.class_name == "GroupQueryAttention":  # up to 3.15 the config has this alias, not the class
        return "grouped_query_attention"
    return _WORD_START.sub("_", layer.class_name.rpartition(">")[2]).lower()


class _Locator:
    def __init__(self, groups: Collection[str], writer: Writer) -> None:
        self.paths: dict[Layer, str] = {}
        self._groups, self._writer = groups, writer
        self._namesakes: defaultdict[tuple[str, str], list[Layer]] = defaultdict(list)
        self._numbered: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
        for group in groups:
            found = _NUMBERED.fullmatch(group[:-1])
            stem, number = (found[1], int(found[2])) if found else (group[:-1], 0)
            self._numbered[stem].append((number, group))

    def visit(self, layer: Layer, path: str) -> Layer:
        """Records where `layer` is, and gives the object that stands for it from now on."""
        if layer in self.paths:
            return layer
        if path not in self._groups and (original := self._original(layer)):
            return original
        self.paths[layer] = path

        if isinstance(layer, Network):
            kept = self._visit_list(layer.layers, self._container(path))
            originals = dict(zip(layer.layers, kept, strict=True))
            layer.layers = list(dict.fromkeys(kept))
            for call in layer.calls:
                call.layer = originals[call.layer]
        for role, inner in layer.inner.items():
            if role in ("layers", "cells"):
                container = self._container(path) if role == "layers" else f"{path}cells/"
                layer.inner[role] = self._visit_list(inner, container)
            else:
                layer.inner[role] = [self.visit(inner[0], f"{path}{role}/")]
        for key, value in layer.config.items():
            if isinstance(value, Layer):
                layer.config[key] = self.visit(value, f"{path}{key}/")
        # Only now, so that no layer is taken for a copy of one that it lies inside.
        self._namesakes[layer.name, layer.class_name].append(layer)
        return layer

    def _container(self, path: str) -> str:
        candidates = [f"{path}{name}/" for name in CONTAINERS]
        return next((group for group in candidates if group in self._groups), candidates[0])

    def _visit_list(self, layers: list[Layer], container: str) -> list[Layer]:
        stored = [layer for layer in layers if not layer.is_operation and layer.class_name != "InputLayer"]
        if self._writer.numbers_every_layer and not container.endswith("_dependencies/"):
            kept = self._visit_counting(stored, container)
        else:
            kept = self._visit_in_stored_order(stored, container)
        return [kept.get(layer, layer) for layer in layers]

    def _visit_counting(self, layers: list[Layer], container: str) -> dict[Layer, Layer]:
        """Keras 3 numbers the layers of each class, whether or not it then stores them here."""
        counts: Counter[str] = Counter()
        kept = {}
        for layer in layers:
            slug = _slug(layer)
            kept[layer] = self.visit(layer, _numbered_path(container + slug, counts[slug]))
            counts[slug] += 1
        return kept

    def _visit_in_stored_order(self, layers: list[Layer], container: str) -> dict[Layer, Layer]:
        """Keras 2 numbered in three different ways, but always upwards, and gave every layer a group."""
        waiting = Counter(_slug(layer) for layer in layers)
        unused = {slug: deque(sorted(self._numbered[container + slug])) for slug in waiting}
        kept = {}
        for layer in layers:
            slug = _slug(layer)
            may_be_copy = layer.is_shared and waiting[slug] > len(unused[slug])
            waiting[slug] -= 1
            if layer in self.paths:
                continue
            if may_be_copy and (original := self._original(layer)):
                kept[layer] = original
            elif unused[slug]:
                kept[layer] = self.visit(layer, unused[slug].popleft()[1])
            else:
                kept[layer] = self.visit(layer, f"{container}{slug} (absent {waiting[slug]})/")
        return kept

    def _original(self, copy: Layer) -> Layer | None:
        """The earlier layer that `copy` repeats, unless several unrelated ones look the same."""
        namesakes = self._namesakes[copy.name, copy.class_name]
        if len(namesakes) != 1 or self.paths[namesakes[0]] not in self._groups:
            return None
        return namesakes[0] if _outline(namesakes[0]) == _outline(copy) else None


def _numbered_path(stem: str, number: int) -> str:
    return f"{stem}_{number}/" if number else f"{stem}/"


def _outline(layer: Layer) -> list[object]:
    """What two copies of one layer have in common. Nested dicts differ by the ids that mark sharing."""
    plain = {key: repr(value) for key, value in layer.config.items() if not isinstance(value, dict)}
    return [plain, *(child.name for child in layer.children())]
