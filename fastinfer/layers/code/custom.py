"""The entries of `custom_objects`: functions that are traced into the graph in place of users' own code."""

from __future__ import annotations

import inspect
import pickle
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fastinfer.errors import FastInferError
from fastinfer.graph.equality import are_equal
from fastinfer.graph.tensor import Tensor, watching
from fastinfer.layers.code.traced import Traced, run_kernel, tracing, wrapped
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import REPLACED, layer
from fastinfer.lowering.replacements import replacement
from fastinfer.util.nest import flatten, map_structure


@layer(REPLACED)
def replaced_layer(call: LayerCall, /, *args: Any, **keywords: Any) -> Any:
    function = replacement(call.layer, call.walker.custom_objects)
    if not any(isinstance(x, Tensor) for x in flatten((args, keywords))):  # a cell gets only its input's size
        raise call.unsupported(
            "custom_objects cannot replace a recurrent cell, or a layer that gets no tensor"
        )
    call.keys_read |= set(call.layer.config)
    specs = call.walker.saved.stored_weights(call.layer)
    weights = [call.weight(spec.name, spec.shape, folder=spec.folder, dtype=spec.dtype) for spec in specs]
    arguments = call.layer.config.get("arguments") if call.layer.class_name == "Lambda" else None
    if hasattr(function, "py_func"):  # Numba's: its result has the shape of its first input
        if arguments:
            raise call.unsupported(f"it has the arguments {list(arguments)}: call its kernel with ops.kernel")
        inputs = flatten(args)
        _require_no_mask(call, {})
        return run_kernel(call, function, [*inputs, *weights], inputs[0].shape[1:], call.dtype)
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        parameters = {}
    _require_no_mask(call, parameters)
    # The call's own arguments come first, also under names such as `mask` and `training`.
    positional = [key for key, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD][: len(args)]
    parameters = {key: x for key, x in parameters.items() if key not in positional}
    offered = {
        "config": dict(call.layer.config),
        "weights": weights,
        "mask": call.mask,
        "training": call.training,
    }
    given = {key: value for key, value in offered.items() if key in parameters}
    given |= {
        key: value
        for key, value in keywords.items()
        if any(x is not None for x in flatten(value)) or (key in parameters and key not in offered)
    }
    given |= {
        key: value for key, value in (arguments or {}).items() if key in parameters or "config" not in given
    }
    if weights and "weights" not in parameters:
        shapes = [spec.shape for spec in specs]
        raise call.unsupported(f"it has weights of the shapes {shapes}, so its function must take `weights`")
    return trace(call, function, args, given)


def _require_no_mask(call: LayerCall, parameters: Mapping[str, object]) -> None:
    if "mask" not in parameters and any(x is not None for x in flatten((call.masks, call.keyword_masks))):
        raise call.unsupported("its input has a mask, so its function must take `mask`, if only to ignore it")


def trace(call: LayerCall, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    if hasattr(function, "py_func"):
        return Masked(run_kernel(call, function, args, args[0].shape[1:], args[0].dtype))
    results, generators = _traced_once(call, function, args, keywords), _global_generators()
    with watching(lambda _: None):  # these tensors do not count against the limits
        again = _traced_once(call, function, args, keywords)
    given = {x for x in flatten((args, keywords)) if isinstance(x, Tensor)}
    if generators != _global_generators() or not are_equal(_tensors(results), _tensors(again), given):
        raise call.unsupported(
            "its function does something else each time, as with NumPy's or Python's random numbers. "
            "It runs only while the model loads, so every call would get the same ones"
        )
    return results


def _global_generators() -> bytes:
    """Their state shows a draw even where two draws come out alike."""
    return pickle.dumps((np.random.get_state(), random.getstate()))


def _tensors(results: Any) -> list[Tensor]:
    return [x for each in flatten(results) for x in (each.value, each.mask) if x is not None]


def _traced_once(call: LayerCall, function: Callable[..., Any], args: Any, keywords: dict[str, Any]) -> Any:
    try:
        with tracing(call):
            results = function(*wrapped(args), **wrapped(keywords))
    except FastInferError:
        raise
    except Exception as error:  # the user's own code, whose traceback comes along
        reason = f"{type(error).__name__}: {error}"
        raise call.unsupported(
            f"its function failed ({reason}). It may use operators and fastinfer.ops"
        ) from error
    if not flatten(results) or not all(isinstance(y, Traced) for y in flatten(results)):
        raise call.unsupported(f"its function must return tensors, not {type(results).__name__}")
    return map_structure(lambda y: Masked(y._tensor, y._mask), results)
