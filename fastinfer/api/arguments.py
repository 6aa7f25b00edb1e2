"""From whatever a caller passes to one array for each input, or to an error that says what is wrong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from fastinfer.api.foreign_arrays import as_array
from fastinfer.errors import InputError
from fastinfer.lowering.feeds import Port
from fastinfer.util.nest import flatten


def arrays_for(ports: Any, x: Any, adopt: Callable[[Port, Any], Any] | None = None) -> list[NDArray[Any]]:
    """`ports` are in the structure that the model declares. The arrays keep their dtypes."""
    flat: list[Port] = flatten(ports)
    arrays = [
        _shaped(port, adopt(port, item) if adopt else as_array(port.name, item))
        for port, item in zip(flat, match_inputs(ports, x), strict=True)
    ]
    if len({array.shape[0] for array in arrays}) > 1:
        counts = ", ".join(
            f"{port.name!r} has {array.shape[0]}" for port, array in zip(flat, arrays, strict=True)
        )
        raise InputError(f"all inputs must have the same number of rows, but {counts}")
    return arrays


def match_inputs(ports: Any, x: Any) -> list[Any]:
    """The caller's items in the order of `flatten(ports)`."""
    flat: list[Port] = flatten(ports)
    names = [port.name for port in flat]
    if isinstance(x, Mapping) or (len(flat) > 1 and hasattr(x, "columns")):
        by_name = not isinstance(ports, dict) or (
            all(name in x for name in names) and not set(ports) <= set(x)
        )
        wanted: dict[str, Any] = (
            dict(zip(names, flat, strict=True)) if by_name else dict(sorted(ports.items()))
        )
        if missing := [key for key in wanted if key not in x]:
            raise InputError(f"the inputs {missing} are missing; the given keys are {list(x)}")
        return [item for key, part in wanted.items() for item in match_inputs(part, x[key])]
    is_sequence = isinstance(x, list | tuple)
    if len(flat) == 1:
        is_wrapped = is_sequence and len(x) == 1 and _is_batch(flat[0], x[0])
        return match_inputs(ports, x[0]) if is_wrapped else [x]
    if is_sequence:
        # In the model's own structure, flat, or nested in any other way, all of which Keras takes.
        own = list(ports) if isinstance(ports, list | tuple) else flat
        for parts, items in ((own, x), (flat, x), (flat, flatten(x) if _holds_arrays(x) else ())):
            if len(items) == len(parts):
                return [item for pair in zip(parts, items, strict=True) for item in match_inputs(*pair)]
    given = f"{len(x)} items" if is_sequence else f"one {type(x).__name__}"
    raise InputError(f"the model takes {len(flat)} inputs, {names}, as a list or a dict, but got {given}")


def only_input(x: Any) -> Any:
    """The array of a model with one input of unknown shape, to which `[array]` is that array, as in Keras."""
    is_wrapped = isinstance(x, list | tuple) and len(x) == 1 and getattr(x[0], "ndim", 0) > 1
    return x[0] if is_wrapped else x


def _holds_arrays(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return all(map(_holds_arrays, x.values() if isinstance(x, dict) else x))
    return x is None or hasattr(x, "shape")


def _is_batch(port: Port, item: Any) -> bool:
    """Whether `[item]` is the list of the model's one input, as opposed to a batch of one row."""
    if item is None or isinstance(item, Mapping):
        return True
    if not hasattr(item, "shape"):
        return False
    is_row = len(item.shape) == len(port.shape) - 1 and _fits((1, *item.shape), port.shape)
    return len(item.shape) > 0 and not is_row


def holds_numbers(array: NDArray[Any]) -> bool:
    return array.dtype.kind in "fiub" or array.dtype.name == "bfloat16"


def _shaped(port: Port, array: NDArray[Any]) -> NDArray[Any]:
    if port.dtype != "string" and not holds_numbers(array):
        found = type(array.item()).__name__ if array.ndim == 0 else f"an array of {array.dtype}"
        raise InputError(f"input {port.name!r}: expected an array of real numbers, but got {found}")
    given = array.shape
    # Like Keras, make up for a last axis of size 1 that is surplus or missing.
    if array.ndim == len(port.shape) + 1 and given[-1] == 1:
        array = array.reshape(given[:-1])
    elif array.ndim == len(port.shape) - 1 > 0 and port.shape[-1] == 1:
        array = array.reshape((*given, 1))
    if _fits(array.shape, port.shape):
        return array
    hint = "; for one sample, add the batch axis: x[None]" if _fits((1, *given), port.shape) else ""
    raise InputError(f"input {port.name!r}: expected shape {(None, *port.shape[1:])}, but got {given}{hint}")


def _fits(given: Sequence[int], declared: Sequence[int | None]) -> bool:
    """Any batch size fits, and any open size but 0."""
    pairs = zip(given[1:], declared[1:], strict=False)
    return len(given) == len(declared) and all(n > 0 if size is None else n == size for n, size in pairs)
