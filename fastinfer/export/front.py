"""The `__init__.py` of an exported wheel. Names from the model's file reach it only as string literals."""

from __future__ import annotations

from typing import Any

from fastinfer import __version__
from fastinfer.runtime.compiled import Compiled
from fastinfer.runtime.cpu_engine import native_ports
from fastinfer.runtime.options import Options
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record

# What the template imports from the wheel's copy of fastinfer.
IMPORTS = {
    "errors": ["FastInferError", "InputError"],
    "export.in_wheel.native": ["Library"],
    "export.in_wheel.restore": ["restore"],
    "runtime.options": ["positive_or_none"],
}

_TEMPLATE = '''\
"""A Keras model, compiled by fastinfer {version}. The code in _fastinfer is under the Apache License 2.0."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from ._fastinfer.errors import FastInferError, InputError
from ._fastinfer.export.in_wheel.native import Library

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

__all__ = [
    "FastInferError", "InputError", "input_names", "input_shape", "output_names", "output_shape",
    "predict", "predict_on_batch", "reset_states", "set_threads",
]

{facts}

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_library = Library(os.path.join(_FOLDER, {library!a}), *{arguments!a})
_shortcut = _library.shortcut({input_keys!a}, {output_keys!a})
_first_try = {first_try}
_restored: dict[str, Any] = {{}}


def predict(
    x: Any, batch_size: int | None = None, verbose: object = "auto", steps: int | None = None
) -> {result}:
    """The model's outputs for the rows of `x`, as new arrays. Takes and gives what Keras's `predict` does."""
    y: {result} | None = None
    if steps is None and ((y := _first_try(x)) is not None or (y := _shortcut(x)) is not None):
        return y
    return _model().predict(x, batch_size, steps)  # type: ignore[no-any-return]


def predict_on_batch(x: Any) -> {result}:
    """Like `predict`, with all of `x` as one batch."""
    y: {result} | None = _shortcut(x)
    return _model().predict_on_batch(x) if y is None else y


def reset_states() -> None:
    """Set the state of stateful recurrent layers back to zero."""
    _model().reset_states()


def set_threads(threads: int | None) -> None:
    """Use at most this many threads in a call. None stands for the cores that the process may use."""
    from ._fastinfer.runtime.options import positive_or_none

    _library.set_threads(positive_or_none("threads", threads))


def _model() -> Any:
    """All that the library cannot do alone. Most programs never need it, and so never import it."""
    if "ready" not in _restored:
        from ._fastinfer.export.in_wheel.restore import restore

        model = restore(os.path.join(_FOLDER, "model.pickle")).running_on(_library)
        model = _restored.setdefault("first", model)  # of threads that race here, one wins
        _library.set_state(model.engine.state.buffer)
        _restored["ready"] = model
    return _restored["ready"]
'''


class Description(Record):
    """A model as its callers see it."""

    standalone: object
    outputs: Any  # `Port`s in the structure that `predict` returns
    facts: dict[str, Any]  # the module's attributes, made of lists, tuples, dicts, text and numbers
    input_keys: list[str] | None  # None if every call needs Python
    output_keys: list[str] | None


def front(description: Description, compiled: Compiled, options: Options, library: str) -> str:
    inputs, outputs = native_ports(compiled)
    is_plain = len(description.input_keys or ()) == 1 and description.output_keys is None
    types = {name: "list[str]" if name.endswith("names") else "Any" for name in description.facts}
    return _TEMPLATE.format(
        version=__version__,
        facts="\n".join(f"{name}: {types[name]} = {value!a}" for name, value in description.facts.items()),
        library=library,
        arguments=(inputs, outputs, len(compiled.symbols), options.threads, options.seed),
        input_keys=description.input_keys,
        output_keys=description.output_keys,
        first_try="_library.attempt" if is_plain else "_shortcut",
        result=_annotation(description.outputs),
    )


def _annotation(ports: Any) -> str:
    if isinstance(ports, tuple):
        return f"tuple[{', '.join(map(_annotation, ports))}]"
    if not isinstance(ports, list | dict):
        return f"NDArray[np.{ports.dtype.replace('bfloat16', 'float32')}]"
    kinds = {*map(_annotation, ports.values() if isinstance(ports, dict) else ports)}
    is_flat = len(flatten(ports)) == len(ports) and all(kind.startswith("NDArray") for kind in kinds)
    item = kinds.pop() if len(kinds) == 1 else "NDArray[Any]" if is_flat else "Any"
    return f"dict[str, {item}]" if isinstance(ports, dict) else f"list[{item}]"
