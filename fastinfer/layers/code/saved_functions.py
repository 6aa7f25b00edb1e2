"""Matches a call of a layer to one of the functions that a SavedModel holds for it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from fastinfer.formats.traces import TENSOR, Trace
from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.dtypes import HALVES
from fastinfer.util.nest import flatten, map_structure

Pairs = list[tuple[str, Any]]


def saved_operands(call: LayerCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Pairs:
    """The call's arguments by name, as Keras would hand them to the layer's `call`."""
    traces = call.walker.saved.code.traces[call.layer]
    found = [(x, pairs) for x in traces if (pairs := _filled(x, args, kwargs, call.training)) is not None]
    if not found:
        mode = ", with training=True" * call.training
        raise call.unsupported(f"none of its saved functions takes the arguments of this call{mode}")
    # The config leaves out the arguments that are at their defaults, and the functions do not mark those.
    settings = [[x for x in flatten([value for _, value in pairs]) if _is_setting(x)] for _, pairs in found]
    if any(each != settings[0] for each in settings):
        raise call.unsupported("it has several saved functions, and this call does not say which it means")
    return next((pairs for trace, pairs in found if _has_shapes(trace, pairs)), found[0][1])


def _is_setting(value: Any) -> bool:
    return not isinstance(value, Masked | None)


def _filled(trace: Trace, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Pairs | None:
    """The trace's arguments with the call's tensors in them. None if it is of another call."""
    traced = dict(trace.arguments)
    given = dict(zip(traced, args, strict=False)) | kwargs
    masks = [
        Masked(x.mask) if isinstance(x, Masked) and x.mask is not None else None for x in flatten(args[:1])
    ]
    if "mask" in traced and given.get("mask") is None:
        given["mask"] = masks if any(masks) else None
    if "training" in traced and bool(traced["training"]) != training:
        return None
    if any(value is not None for name, value in given.items() if name not in traced):
        return None
    values: list[Any] = []
    for name, value in traced.items():
        wanted = flatten(value)
        offered = flatten(given[name]) if name in given else [None if x == TENSOR else x for x in wanted]
        if all(x is None for x in [*wanted, *offered]):
            continue
        if len(offered) != len(wanted) or wanted != [TENSOR if isinstance(x, Masked) else x for x in offered]:
            return None
        values += [x for x in offered if isinstance(x, Masked)]
    remaining = (_cast(x, declared["dtype"]) for x, declared in zip(values, _declared(trace), strict=False))
    return [
        (name, map_structure(lambda x: next(remaining) if x == TENSOR else x, y))
        for name, y in traced.items()
    ]


def _declared(trace: Trace) -> Iterator[dict[str, Any]]:
    return (trace.function.nodes[name].attributes for name in trace.function.parameters)


def _cast(x: Masked, dtype: str) -> Masked:
    """Keras casts floats to the layer's dtype before its `call`, which then sees no mask on them."""
    if isinstance(x.value, Tensor) and x.value.is_float and dtype in ("float32", "float64", *HALVES):
        half = dtype if dtype in HALVES else None
        return Masked(ops.cast(x.value, "float32" if half else dtype), half=half)
    return Masked(x.value, half=x.half)


def _has_shapes(trace: Trace, pairs: Pairs) -> bool:
    """Apart from the batch size."""
    given = [x.value.shape for x in flatten(pairs) if isinstance(x, Masked)]
    return all(
        shape is None
        or (len(shape) == len(own) and all(a in (None, b) for a, b in zip(shape[1:], own[1:], strict=True)))
        for own, shape in zip(given, (x["shape"] for x in _declared(trace)), strict=False)
    )
