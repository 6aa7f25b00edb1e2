"""A subclassed model declares no inputs. It gets them from its first call, as open as its code allows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from fastinfer.api.foreign_arrays import as_array
from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.formats.subclassed import Declared, network_around
from fastinfer.graph import dims
from fastinfer.lowering.lower import Lowered, Request, lower
from fastinfer.passes.simplify import lift_requirements
from fastinfer.util.nest import flatten

Axis = tuple[str, int]  # of the input with that name
_MOST_SINGLE_TRIES = 8


def dtype_for(array: Any, floats: str = "float32") -> str:
    """The dtype in which Keras's `predict` hands an array to a subclassed model."""
    return (
        "string" if array.dtype.kind in "OSTU" else floats if array.dtype.kind in "fV" else array.dtype.name
    )


def declared_by_call(saved: ModelFile, x: Any) -> tuple[Any, Declared]:
    floats = "float64" if saved.code.live_model.compute_dtype == "float64" else "float32"

    def describe(name: str, item: Any) -> tuple[str, tuple[int, ...]]:
        if not (array := as_array(name, item)).ndim:
            raise InputError(f"input {name!r}: expected an array with a batch axis, but got one value")
        return dtype_for(array, floats), array.shape

    return _declared(x, describe, lambda item: hasattr(item, "shape"))


def declared_by_keras(saved: ModelFile) -> tuple[Any, Declared]:
    """What Keras remembers of the model's first call. Keras 3 forgets the dtypes, and then assumes floats."""
    model = saved.code.live_model
    wired = getattr(model, "_inputs_struct", None)  # of a functional model with a `call` of its own
    if (specs := getattr(model, "_saved_model_inputs_spec", None) if wired is None else wired) is not None:
        return _declared(
            specs,
            lambda _, x: (getattr(x.dtype, "name", x.dtype), tuple(x.shape)),
            lambda x: hasattr(x, "shape"),
        )
    shapes = (model.get_build_config() or {}).get("input_shape")
    if not shapes:
        raise InputError("the model records no input shape, so this is known only after the first predict")
    return _declared(
        shapes,
        lambda _, shape: (model.compute_dtype, tuple(shape)),
        lambda x: isinstance(x, list | tuple) and not any(isinstance(n, list | tuple | dict) for n in x),
    )


def _declared(
    x: Any, describe: Callable[[str, Any], Any], is_leaf: Callable[[Any], bool]
) -> tuple[Any, Declared]:
    declared = {}

    def is_nested(item: Any) -> bool:
        if isinstance(item, list | tuple) and not is_leaf(item):  # as opposed to a list of rows
            return bool(item) and all(is_leaf(each) or is_nested(each) for each in item)
        return isinstance(item, Mapping)

    def named(item: Any, name: str) -> Any:
        if not is_nested(item):
            declared[name or "input"] = describe(name or "input", item)
            return name or "input"
        if isinstance(item, Mapping):
            return {key: named(each, f"{name}_{key}" if name else str(key)) for key, each in item.items()}
        names = [named(each, f"{name or 'input'}_{i}") for i, each in enumerate(item, 1)]
        return names if isinstance(item, list) else tuple(names)

    return named(x, ""), declared


def with_inputs(saved: ModelFile, request: Request, names: Any, declared: Declared) -> ModelFile:
    """The model with these inputs, in which every size is open that its code leaves open."""
    layer = saved.network.layers[-1]

    def having(opened: set[Axis]) -> ModelFile:
        shapes = {
            name: (dtype, tuple(None if i == 0 or (name, i) in opened else n for i, n in enumerate(shape)))
            for name, (dtype, shape) in declared.items()
        }
        return saved.with_network(network_around(layer, names, shapes))

    def try_with(opened: set[Axis]) -> set[Axis] | None:
        """Those of the axes that really may have other sizes. None if the code needs one of them."""
        with suppress(ModelFileError, UnsupportedError):
            return opened - _pinned(lower(having(opened), request), flatten(names), declared)
        return None

    axes = {(name, i) for name, (_, shape) in declared.items() for i in range(1, len(shape))}
    if (opened := try_with(axes)) is None:
        lower(having(opened := set()), request)  # if even this fails, its error is the one to show
        for group in _groups(axes, declared):
            if not group <= opened and group != axes:
                opened = try_with(opened | group) or opened
    return having(opened)


def _groups(axes: set[Axis], declared: Declared) -> Iterator[set[Axis]]:
    """Axes to try together, the likeliest first: the last axis of floats mostly holds features."""
    yield {
        (name, i) for name, i in axes if "float" not in declared[name][0] or i < len(declared[name][1]) - 1
    }
    yield from ({x for x in axes if x[1] == i} for i in sorted({i for _, i in axes}))
    if 1 < len(declared) <= _MOST_SINGLE_TRIES:
        yield from ({axis} for axis in sorted(axes))


def _pinned(lowered: Lowered, names: list[str], declared: Declared) -> set[Axis]:
    """The open axes that a condition ties to one size, as a weight's shape does. Fixed ones run faster."""
    axes = {f"in{k}_{i}": (name, i) for k, name in enumerate(names) for i in range(len(declared[name][1]))}
    doubled = {symbol: 2 * (declared[name][1][i] or 1) for symbol, (name, i) in axes.items()}
    pinned = set()
    for condition in lift_requirements(lowered.graph).conditions:
        check = condition.checked()
        symbols = dims.symbols_in(condition.requirement.left, condition.requirement.right)
        if check.relation == "==" and symbols <= doubled.keys() and check.violation(doubled):
            pinned |= {axes[symbol] for symbol in symbols}
    return pinned
