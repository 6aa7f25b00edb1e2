"""The one table from Keras's class names to lowerings. A name from a file is only ever a key into it."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from fastinfer.formats import Layer, Writer
from fastinfer.util.record import Record

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

KERAS_OPS = "keras.ops"  # one entry for all these nodes, because "Add" names both a layer and one of them
REPLACED = "custom_objects"  # one entry for all layers that the user has given a function for
TRACED = "traces"  # one entry for all layers that run by a trace of their code

# Importing the whole catalogue takes longer than loading a small model. So its modules are imported one by
# one until a class is found: these first, and then all others.
_CATALOGUE = "fastinfer.layers"
_USUAL_MODULES = (
    "core.dense", "regularization", "normalization", "activation.layers", "reshaping.shapes", "merging",
    "convolution.conv", "pooling", "reshaping.borders", "core.embedding", "recurrent.rnn",
    "recurrent.wrappers", "attention.multi_head", "operations",
)  # fmt: skip


class Entry(Record):
    lowering: Callable[..., Any]
    passes_mask: bool
    ignores: frozenset[str]
    note: str
    takes_text: bool
    objection: Callable[[Layer], str | None]


LAYERS: dict[str, Entry] = {}
REFUSED: dict[str, str] = {}  # class name -> why
# For settings that many classes share. Given `custom_objects` too, each returns a reason to refuse, or None.
CHECKS: list[Callable[[Layer, Writer, Mapping[str, Any]], str | None]] = []


def layer(
    *class_names: str,
    passes_mask: bool = False,
    ignores: Iterable[str] = (),
    note: str = "",
    takes_text: bool = False,
    objection: Callable[[Layer], str | None] = lambda _: None,
) -> Callable[[Lowering], Lowering]:
    """Register `lowering(call, *args, **kwargs)`, which takes the arguments of the Keras layer's `call`.

    It returns tensors, in Keras's structure. They have no mask, unless they are `Masked` or the layer
    `passes_mask`. `ignores` names config keys that do not matter at inference: a key that is neither
    read nor ignored refuses the layer. `note` states a limit, for the support table. `objection` gives
    a reason to refuse that the config alone shows, so that one error can list it with all others.
    """

    def register(lowering: Lowering) -> Lowering:
        for name in class_names:
            assert name not in LAYERS, f"{name} is registered twice"
            LAYERS[name] = Entry(lowering, passes_mask, frozenset(ignores), note, takes_text, objection)
        return lowering

    return register


def refuse(*class_names: str, because: str) -> None:
    REFUSED.update(dict.fromkeys(class_names, because))


def find(layer: Layer) -> Entry | None:
    return None if layer.is_custom else look_up(KERAS_OPS if layer.is_operation else layer.class_name)


def look_up(class_name: str) -> Entry | None:
    """Afterwards, `REFUSED` has the class too if any module refuses it."""
    for module in _modules():
        if (entry := LAYERS.get(class_name)) is not None:
            importlib.import_module(entry.lowering.__module__)  # another thread may still be importing it
            return entry
        importlib.import_module(module)
    return LAYERS.get(class_name)


def load_all() -> None:
    look_up("")


def _modules() -> Iterator[str]:
    yield from (f"{_CATALOGUE}.{name}" for name in _USUAL_MODULES)
    import pkgutil

    package = importlib.import_module(_CATALOGUE)
    yield from (module.name for module in pkgutil.walk_packages(package.__path__, f"{_CATALOGUE}."))
