"""Follows a network's wiring and calls the lowering of each layer."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fastinfer.errors import FastInferError, ModelFileError, UnsupportedError
from fastinfer.formats import (
    Call,
    Layer,
    Needs,
    Network,
    SavedModel,
    Source,
    WeightSpec,
    flatten,
    map_structure,
)
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import label
from fastinfer.graph.tensor import DTYPES, Tensor
from fastinfer.layers import registry
from fastinfer.layers.call import LayerCall, Masked
from fastinfer.layers.call_order import calls_in_keras_order
from fastinfer.layers.code import custom
from fastinfer.layers.dtypes import HALVES
from fastinfer.layers.feeds import Feeds, Text
from fastinfer.layers.support import is_operation

_TRAINING_ONLY_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
# Their dtype is that of their results alone.
_NOT_CASTING = (
    "CategoryEncoding", "Discretization", "Embedding", "Hashing", "IntegerLookup", "StringLookup",
    "TextVectorization",
)  # fmt: skip


@dataclass
class Walker:
    """Everything that the lowerings of one model build up together."""

    saved: SavedModel
    custom_objects: Mapping[str, Any]
    feeds: Feeds = field(default_factory=Feeds)
    specs: list[WeightSpec] = field(default_factory=list)
    needs: dict[Layer, Needs] = field(default_factory=lambda: defaultdict(Needs))
    updates: dict[Tensor, Tensor] = field(default_factory=dict)  # state -> its next value
    results: dict[Layer, list[Any]] = field(default_factory=lambda: defaultdict(list))  # of each call
    noise_streams: int = 0
    weight_filters: dict[Layer, Callable[[WeightSpec, Tensor], Tensor]] = field(default_factory=dict)
    _weights: dict[tuple[Layer, str, str], Tensor] = field(default_factory=dict)

    def custom_activation(self, call: LayerCall, name: str) -> Callable[[Tensor], Tensor] | None:
        function = custom.activation_for(name, self.custom_objects)
        return function and (lambda x: flatten(custom.trace(call, function, [x], {}))[0].value)

    def weight(self, layer: Layer, spec: WeightSpec, dtype: str) -> Tensor:
        key = (layer, spec.folder, spec.name)  # a shared layer asks once for each call
        if key not in self._weights:
            self._weights[key] = Tensor(p.Weight(len(self.specs)), (), spec.shape, dtype, (layer.name,))
            self.specs.append(spec)
            self.needs[layer].weights.append(spec)
            if layer in self.weight_filters:
                self._weights[key] = self.weight_filters[layer](spec, self._weights[key])
        if self._weights[key].shape != spec.shape:
            raise ModelFileError(f"{layer}: it is called on inputs of different sizes")
        return self._weights[key]

    def walk(self, network: Network, fed: Sequence[Masked], training: bool) -> Any:
        """The network's outputs, in their structure, for its flattened inputs."""
        made: dict[Call, list[Masked]] = {}
        for source, x in zip(flatten(network.inputs), fed, strict=True):
            made[source.call] = [x]
            self.results[source.call.layer].append(x)

        def resolve(item: Any) -> Any:
            if isinstance(item, slice):
                bounds = map(resolve, (item.start, item.stop, item.step))
                return slice(*(x.value if isinstance(x, Masked) else x for x in bounds))
            if not isinstance(item, Source):
                return item
            if item.index >= len(made.get(item.call, ())):
                raise ModelFileError(f"{item.call.layer}: it has no output number {item.index}")
            return made[item.call][item.index]

        for call in calls_in_keras_order(network):
            if call.layer.class_name != "InputLayer":
                args, kwargs = map_structure(resolve, (call.args, call.kwargs))
                made[call] = flatten(self.apply(call.layer, args, kwargs, training))
        return map_structure(resolve, network.outputs)

    def apply(self, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
        kwargs = dict(kwargs)
        own = kwargs.pop("training", None)
        # In Keras 3.0 to 3.15, `predict` overrides the flag of every node.
        if own is not None and not (3, 0) <= self.saved.writer.version < (3, 16):
            training = bool(own)
        args = map_structure(lambda x: Masked(x) if isinstance(x, Tensor) else x, tuple(args))
        if isinstance(layer, Network):
            results = self.walk(layer, _nested_inputs(layer, args, kwargs), training)
        else:
            results = _lower_call(LayerCall(self, layer, training=training), args, kwargs)
        self.results[layer].append(results)
        return results


def _lower_call(call: LayerCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    function = custom.replacement(call.layer, call.walker.custom_objects)
    entry = registry.find(call.layer) if function is None else custom.entry_for(function)
    if entry is None:
        raise call.unsupported("it is not implemented in this place")
    given = [x for x in flatten((args, kwargs)) if isinstance(x, Masked)]
    if not entry.takes_text and any(isinstance(x.value, Text) for x in given):
        raise call.unsupported("it gets strings, which only lookup, hashing and vectorization layers take")
    call.masks, call.keyword_masks = map_structure(
        lambda x: x.mask if isinstance(x, Masked) else None, (args, kwargs)
    )
    call.half, call.integers = _half_of_results(call, given), _integers_of(call)

    def unwrap(item: Any) -> Any:
        x = item.value if isinstance(item, Masked) else item
        is_cast = isinstance(x, Tensor) and x.is_float and not is_operation(call.layer)
        return ops.cast(x, call.integers or call.dtype) if is_cast else x

    values, keywords = map_structure(unwrap, (args, kwargs))
    try:
        results = entry.lowering(call, *values, **_accepted(call, entry, keywords))
    except FastInferError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        # A config is untrusted JSON, so a setting may have any type and any value.
        raise call.malformed(f"its settings or inputs make no sense: {error}") from error
    _refuse_unread_settings(call, entry)

    # A mask given by hand is passed on in place of the implicit one, except in Keras 3 before 3.11.
    explicit = None if (3, 0) <= call.writer.version < (3, 11) else keywords.get("mask")
    passed = explicit if isinstance(explicit, Tensor) and explicit.dtype == "bool" else call.mask

    def wrap(result: Any) -> Masked:
        if not isinstance(result, Masked):
            result = Masked(result, passed if entry.passes_mask else None)
        label([x for x in (result.value, result.mask) if isinstance(x, Tensor)], (call.layer.name,))
        is_float32 = isinstance(result.value, Tensor) and result.value.dtype == "float32"
        return Masked(result.value, result.mask, (result.half or call.half) if is_float32 else None)

    return map_structure(wrap, results)


def _half_of_results(call: LayerCall, given: list[Masked]) -> str | None:
    if not is_operation(call.layer):
        return call.policy if call.policy in HALVES else None
    halves = {x.half for x in given if isinstance(x.value, Tensor) and x.value.is_float}
    return halves.pop() if len(halves) == 1 else None


def _integers_of(call: LayerCall) -> str | None:
    """Keras 3 casts floats to a layer's dtype even if that is no float. Keras 2 then leaves them alone."""
    if call.writer.generation < 3 or is_operation(call.layer) or call.layer.class_name in _NOT_CASTING:
        return None
    return call.policy if call.policy in DTYPES and not call.policy.startswith("float") else None


def _accepted(call: LayerCall, entry: registry.Entry, keywords: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments that the lowering takes. Others must not matter."""
    if not keywords:
        return keywords
    parameters = inspect.signature(entry.lowering).parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return keywords
    for key, value in keywords.items():
        # A layer that has no use for a mask ignores it.
        if key not in parameters and key != "mask" and any(x is not None for x in flatten(value)):
            raise call.unsupported(f"the argument {key!r} is not implemented")
    return {key: value for key, value in keywords.items() if key in parameters}


def _refuse_unread_settings(call: LayerCall, entry: registry.Entry) -> None:
    known = call.keys_read | entry.ignores | {"dtype", "name", "trainable"}
    for key, value in call.layer.config.items():
        if key not in known and value is not None and not key.endswith(_TRAINING_ONLY_SUFFIXES):
            raise call.unsupported(f"the setting {key}={value!r} is not implemented")


def _nested_inputs(network: Network, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Masked]:
    """The arguments of a nested model, in the order, dtypes and ranks of its inputs."""
    layers = [source.call.layer for source in flatten(network.inputs)]
    given = args[0] if args else kwargs.get("inputs")
    if isinstance(given, dict):  # it goes by name, and may have more entries than the model reads
        keys = sorted(network.inputs) if isinstance(network.inputs, dict) else [each.name for each in layers]
        given = [given[key] for key in keys] if set(keys) <= set(given) else given
    given, masks = flatten(given), flatten(kwargs.get("mask"))
    if len(given) != len(layers):
        raise ModelFileError(f"{network}: it takes {len(layers)} inputs, and gets {len(given)}")
    if not all(isinstance(x, Masked) for x in given):
        raise UnsupportedError(f"{network}: it is called on something that is no tensor")
    if len(masks) == len(given):
        given = [
            Masked(x.value, mask.value, x.half) if mask else x for x, mask in zip(given, masks, strict=True)
        ]
    return [_conformed(x, layer.config) for x, layer in zip(given, layers, strict=True)]


def _conformed(given: Masked, declared: dict[str, Any]) -> Masked:
    x, dtype, shape = given.value, declared["dtype"], declared["batch_shape"]
    if not isinstance(x, Tensor):
        return given
    if shape and x.rank == len(shape) + 1 and x.shape[-1] == 1:
        x = ops.squeeze(x, -1)
    elif shape and x.rank == len(shape) - 1 and shape[-1] == 1:
        x = ops.expand_dims(x, -1)
    if dtype in HALVES:
        return Masked(ops.cast(x, "float32"), given.mask, dtype)
    return Masked(ops.cast(x, dtype), given.mask) if dtype in DTYPES else Masked(x, given.mask, given.half)
