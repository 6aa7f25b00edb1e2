"""The entries of `custom_objects`: functions that are traced into the graph in place of users' own code."""

from __future__ import annotations

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.formats.keras.live_layers import is_written_for_keras
from fastinfer.formats.traces import Spec, Trace
from fastinfer.graph.equality import are_equal
from fastinfer.graph.tensor import Tensor, watching
from fastinfer.layers.code.traced import Traced, run_kernel, tracing, wrapped
from fastinfer.layers.code.traces import run_traced
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import REPLACED, layer
from fastinfer.lowering.replacements import replacement, traced_earlier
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
    operands = _with_masks(call, args, keywords), [Masked(x) for x in weights], call.training
    if function is traced_earlier:
        return run_traced(call, "call", operands, None)
    try:
        parameters = dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        parameters = {}
    if call.layer.class_name != "Lambda" or call.layer.config.get("mask"):  # or else Keras ignores it too
        _require_no_mask(call, parameters)
    # The call's own arguments come first, also under names such as `mask` and `training`.
    positional = [key for key, x in parameters.items() if x.kind <= x.POSITIONAL_OR_KEYWORD][: len(args)]
    parameters = {key: x for key, x in parameters.items() if key not in positional}
    if weights and "weights" not in parameters:
        shapes = [spec.shape for spec in specs]
        raise call.unsupported(f"it has weights of the shapes {shapes}, so its function must take `weights`")

    def apply(passed: Any, weights: list[Any], training: bool) -> Any:
        args, keywords, mask = passed
        offered = {"config": dict(call.layer.config), "weights": weights, "mask": mask, "training": training}
        given = {key: value for key, value in offered.items() if key in parameters}
        given |= {
            key: value
            for key, value in keywords.items()
            if any(x is not None for x in flatten(value)) or (key in parameters and key not in offered)
        }
        given |= {k: x for k, x in (arguments or {}).items() if k in parameters or "config" not in given}
        return function(*args, **given)

    results = _run(call, "call", function, apply, operands)
    if call.layer.config.get("mask") and all(y.mask is None for y in flatten(results)):
        raise call.unsupported("it computes a mask of its own, so its function must return one")
    return results


def activation(call: LayerCall, name: str, function: Callable[..., Any], x: Tensor) -> Tensor:
    if hasattr(function, "py_func"):
        return run_kernel(call, function, [x], x.shape[1:], x.dtype)
    if function is traced_earlier:
        results = run_traced(call, name, [Masked(x)], None)
    else:
        results = _run(call, name, function, function, [Masked(x)])
    y: Tensor = flatten(results)[0].value
    return y


def _with_masks(call: LayerCall, args: Any, keywords: dict[str, Any]) -> Any:
    return map_structure(lambda x: Masked(x) if isinstance(x, Tensor) else x, (args, keywords, call.mask))


def _require_no_mask(call: LayerCall, parameters: Mapping[str, object]) -> None:
    if "mask" not in parameters and any(x is not None for x in flatten((call.masks, call.keyword_masks))):
        raise call.unsupported("its input has a mask, so its function must take `mask`, if only to ignore it")


def _run(call: LayerCall, role: str, function: Any, apply: Callable[..., Any], operands: Any) -> Any:
    """`apply(*operands)` calls the user's `function`, which is written in `fastinfer.ops` or for Keras."""

    def record(arguments: Any, specs: Sequence[Spec]) -> Trace:
        from fastinfer.lowering.tracing import trace_function

        return trace_function(call.layer, role, function, apply, arguments, specs)

    def with_tensorflow() -> Any:
        if "tensorflow" not in sys.modules:  # then the function cannot be using it
            raise UnsupportedError("TensorFlow is not imported")
        results = run_traced(call, role, operands, record)
        if not flatten(results) or None in flatten(results):
            raise call.unsupported("its function must return tensors")
        names = call.walker.custom_objects
        call.walker.saved.code.functions |= {name for name in names if names[name] is function}
        return results

    def with_own_operations() -> Any:
        return _in_own_operations(
            call, apply, map_structure(lambda x: x.value if isinstance(x, Masked) else x, operands)
        )

    likely, other = with_own_operations, with_tensorflow
    if is_written_for_keras(function) and "tensorflow" in sys.modules:
        likely, other = other, likely
    try:
        return likely()
    except UnsupportedError:
        with suppress(UnsupportedError):
            return other()
        raise


def _in_own_operations(call: LayerCall, function: Callable[..., Any], args: Any) -> Any:
    results, generators = _traced_once(call, function, args), _global_generators()
    with watching(lambda _: None):  # these tensors do not count against the limits
        again = _traced_once(call, function, args)
    given = {x for x in flatten(args) if isinstance(x, Tensor)}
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


def _traced_once(call: LayerCall, function: Callable[..., Any], args: Any) -> Any:
    try:
        with tracing(call):
            results = function(*wrapped(args))
    except FastInferError:
        raise
    except Exception as error:  # the user's own code, whose traceback comes along
        reason = f"{type(error).__name__}: {error}"
        raise call.unsupported(
            f"its function failed ({reason}). It may use fastinfer.ops, keras.ops or TensorFlow"
        ) from error
    if not flatten(results) or not all(isinstance(y, Traced) for y in flatten(results)):
        raise call.unsupported(f"its function must return tensors, not {type(results).__name__}")
    return map_structure(lambda y: Masked(y._tensor, y._mask), results)
