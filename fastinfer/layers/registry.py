"""The one table from Keras's class names to lowerings. A name from a file is only ever a key into it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastinfer.formats import Layer

Lowering = TypeVar("Lowering", bound=Callable[..., Any])


@dataclass(frozen=True)
class Entry:
    lowering: Callable[..., Any]
    passes_mask: bool
    ignores: frozenset[str]
    note: str


LAYERS: dict[str, Entry] = {}
OPERATIONS: dict[str, Entry] = {}  # `keras.ops` nodes, apart because "Add" is both a layer and one of these
REFUSED: dict[str, str] = {}  # class name -> why


def layer(
    *class_names: str,
    passes_mask: bool = False,
    ignores: Iterable[str] = (),
    note: str = "",
    table: dict[str, Entry] = LAYERS,
) -> Callable[[Lowering], Lowering]:
    """Register `lowering(call, *args, **kwargs)`, which takes the arguments of the Keras layer's `call`.

    It returns tensors, in Keras's structure. They have no mask, unless they are `Masked` or the layer
    `passes_mask`. `ignores` names config keys that do not matter at inference: a key that is neither
    read nor ignored refuses the layer. `note` states a limit, for the support table.
    """

    def register(lowering: Lowering) -> Lowering:
        for name in class_names:
            assert name not in table, f"{name} is registered twice"
            table[name] = Entry(lowering, passes_mask, frozenset(ignores), note)
        return lowering

    return register


def refuse(*class_names: str, because: str) -> None:
    REFUSED.update(dict.fromkeys(class_names, because))


def find(layer: Layer) -> Entry | None:
    if layer.is_custom:
        return None
    return (OPERATIONS if layer.is_operation else LAYERS).get(layer.class_name)
