"""The one table from Keras's class names to lowerings. A name from a file is only ever a key into it."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from fastinfer.formats import Layer

Lowering = TypeVar("Lowering", bound=Callable[..., Any])

KERAS_OPS = "keras.ops"  # one entry for all these nodes, because "Add" names both a layer and one of them


@dataclass(frozen=True)
class Entry:
    lowering: Callable[..., Any]
    passes_mask: bool
    ignores: frozenset[str]
    note: str
    takes_text: bool
    objection: Callable[[Layer], str | None]


LAYERS: dict[str, Entry] = {}
REFUSED: dict[str, str] = {}  # class name -> why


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
    if layer.is_custom:
        return None
    return LAYERS.get(KERAS_OPS if layer.is_operation else layer.class_name)
