"""Calls a user's code on symbolic tensors, and keeps the graph as plain data."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import tensorflow as tf

from fastinfer.errors import UnsupportedError
from fastinfer.formats import Layer
from fastinfer.formats.tensorflow.concrete import read_concrete
from fastinfer.formats.traces import MASKED_TENSOR, REMASKED, TENSOR, OwnCode, Spec, Trace
from fastinfer.lowering.tracing.captures import captures_of
from fastinfer.lowering.tracing.hazards import Hazard, faithful
from fastinfer.lowering.tracing.known_sizes import differs_at_known_sizes
from fastinfer.lowering.tracing.sublayers import Watch
from fastinfer.util.nest import flatten, map_structure

_TRACING = threading.RLock()  # a trace changes the user's layers for a moment


def trace_layer(
    layer: Layer, code: OwnCode, arguments: Any, specs: Sequence[Spec], wanted: Collection[str]
) -> Trace:
    """`arguments` are `(args, kwargs, training)`. `wanted` names the layers inside whose results are kept."""
    live, model = code.live_layers[layer], code.live_model
    parts = [code.live_layers[part] for part in layer.inner.get("parts", ())]

    def run(args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
        given = [(x, _mask_of(x)) for x in flatten((args, kwargs)) if tf.is_tensor(x)]
        with Watch(live, parts, wanted) as watch:
            results = live(*args, **kwargs, training=training)
        # A mask is an attribute of its tensor, so a layer that returns its input masks it for others too.
        remasked = [None if _mask_of(x) is mask or _mask_of(x) is None else x for x, mask in given]
        return results, watch.results | ({REMASKED: remasked} if any(x is not None for x in remasked) else {})

    with _TRACING:
        count = len(model.weights)
        trace = _checked(layer, "call", run, arguments, specs, model, _code_in(live))
        if len(model.weights) != count:
            raise UnsupportedError(
                f"{layer}: it had not made its weights yet. Call the model once, or train it"
            )
    return Watch.with_parts(trace)


def trace_function(
    layer: Layer, role: str, function: Any, apply: Callable[..., Any], arguments: Any, specs: Sequence[Spec]
) -> Trace:
    """`apply(*arguments)` calls the user's `function`."""
    with _TRACING:
        return _checked(layer, role, lambda *given: (apply(*given), {}), arguments, specs, None, [function])


def _code_in(live: Any) -> list[Any]:
    """The layers, and the functions of the Lambda layers among them."""
    layers = list(live._flatten_layers())
    return layers + [x.function for x in layers if callable(vars(x).get("function"))]


def _checked(
    layer: Layer,
    role: str,
    run: Callable[..., Any],
    arguments: Any,
    specs: Sequence[Spec],
    model: Any,
    code: Sequence[Any],
) -> Trace:
    try:
        return faithful(
            lambda: _trace(role, run, arguments, specs, model),
            lambda: differs_at_known_sizes(lambda each: _concrete(run, arguments, each)[0], specs),
            code,
        )
    except Hazard as hazard:
        raise UnsupportedError(f"{layer}: {hazard}") from hazard.__cause__


def _concrete(run: Callable[..., Any], arguments: Any, specs: Sequence[Spec]) -> tuple[Any, Any]:
    """A function that gives the results and then their masks, and the results in their structure."""
    count = sum(x in (TENSOR, MASKED_TENSOR) for x in flatten(arguments) if isinstance(x, str))
    results: Any = None

    def body(*placeholders: Any) -> list[Any]:
        nonlocal results
        tensors, masks = iter(placeholders[:count]), iter(placeholders[count:])

        def argument(item: Any) -> Any:
            if not isinstance(item, str) or item not in (TENSOR, MASKED_TENSOR):
                return item
            x = next(tensors)
            if item == MASKED_TENSOR:
                x._keras_mask = next(masks)
            return x

        results = _as_tensors(run(*map_structure(argument, arguments)))
        made = [y for y in flatten(results) if y is not None]
        return made + [mask for y in made if (mask := _mask_of(y)) is not None]

    # This mark keeps AutoGraph out of our own code. It stays on for Keras 2, which converts a layer's `call`.
    body.autograph_info__ = None  # type: ignore[attr-defined]
    concrete = tf.function(body).get_concrete_function(*(tf.TensorSpec(x.shape, x.dtype) for x in specs))
    return concrete, results


def _trace(role: str, run: Callable[..., Any], arguments: Any, specs: Sequence[Spec], model: Any) -> Trace:
    concrete, results = _concrete(run, arguments, specs)
    made = [y for y in flatten(results) if y is not None]
    function, library = read_concrete(concrete)
    return Trace(
        role,
        arguments,
        map_structure(lambda y: None if y is None else y.dtype.name, results),
        tuple(i for i, y in enumerate(made) if _mask_of(y) is not None),
        captures_of(concrete, [function, *library.values()], model),
        function,
        library,
    )


def _mask_of(y: Any) -> Any:
    return getattr(y, "_keras_mask", None)


def _as_tensors(results: Any) -> Any:
    """Dense tensors or None, in Python's own containers and not in Keras's subclasses of them."""
    if isinstance(results, Mapping):
        kind = OrderedDict if isinstance(results, OrderedDict) else dict
        return kind((key, _as_tensors(item)) for key, item in results.items())
    if isinstance(results, list | tuple):
        return (list if isinstance(results, list) else tuple)(map(_as_tensors, results))
    if isinstance(results, tf.RaggedTensor | tf.SparseTensor):
        raise Hazard("it returns a ragged or sparse tensor, which is not implemented")
    return results if results is None or isinstance(results, tf.Tensor) else tf.convert_to_tensor(results)
