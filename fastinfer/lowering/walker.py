"""Follows a network's wiring and calls the lowering of each layer."""

from __future__ import annotations

import inspect
import reprlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np

from fastinfer.errors import FastInferError, ModelFileError, UnsupportedError
from fastinfer.formats import (
    Call,
    Layer,
    ModelFile,
    Needs,
    Network,
    Source,
    WeightKey,
    WeightSpec,
)
from fastinfer.formats.keras.settings import TRAINING_ONLY_SUFFIXES
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.graph import label
from fastinfer.graph.ops.annotations import distinct
from fastinfer.graph.tensor import DTYPES, ShapeError, Tensor
from fastinfer.lowering import registry, strings
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.call_order import calls_in_keras_order
from fastinfer.lowering.dtypes import HALVES
from fastinfer.lowering.feeds import Feeds, Text
from fastinfer.lowering.replacements import replacement
from fastinfer.lowering.support import is_operation
from fastinfer.util.nest import flatten, map_structure
from fastinfer.util.record import Record

_BRIEF = reprlib.Repr()
_BRIEF.maxdict = 16
# Their dtype is that of their results alone.
_NOT_CASTING = (
    "CategoryEncoding", "Discretization", "Embedding", "Hashing", "IntegerLookup", "StringLookup",
    "TextVectorization",
)  # fmt: skip


class Walker(Record, eq=False, frozen=False):
    """Everything that the lowerings of one model build up together."""

    saved: ModelFile
    custom_objects: Mapping[str, Any]
    streamed_lengths: frozenset[int | None] = frozenset()  # as in `Request`
    wanted: Sequence[str] = ()  # the names of layers whose results, or derivatives by them, are asked for
    feeds: Feeds = field(default_factory=Feeds)
    weights: dict[WeightKey, Tensor] = field(default_factory=dict)  # by the index of `Weight`
    needs: dict[Layer, Needs] = field(default_factory=lambda: defaultdict(Needs))
    updates: dict[Tensor, Tensor] = field(default_factory=dict)  # state -> its next value
    results: dict[Layer, list[Any]] = field(default_factory=lambda: defaultdict(list))  # of each call
    noise_streams: int = 0
    last_training: bool = False  # the flag that a call was last given
    stand_ins: strings.StandIns = field(default_factory=strings.StandIns)
    weight_filters: dict[Layer, Callable[[WeightSpec, Tensor], Tensor]] = field(default_factory=dict)

    def weight(self, layer: Layer, spec: WeightSpec, dtype: str) -> Tensor:
        if (key := WeightKey.of(layer, spec)) not in self.weights:  # a shared layer asks once for each call
            if any((x.folder, x.name) == (spec.folder, spec.name) for x in self.needs[layer].weights):
                raise ModelFileError(f"{layer}: it is called on inputs of different sizes")
            self.weights[key] = Tensor(p.Weight(len(self.weights)), (), spec.shape, dtype, (layer.name,))
            self.needs[layer].weights.append(spec)
            if layer in self.weight_filters:
                self.weights[key] = self.weight_filters[layer](spec, self.weights[key])
        return self.weights[key]

    def walk(self, network: Network, fed: Sequence[Any], training: bool) -> Any:
        """The network's outputs, in their structure, for its flattened inputs, which may be None."""
        made: dict[Call, Any] = {}
        for source, x in zip(flatten(network.inputs), fed, strict=True):
            made[source.call] = x
            self.results[source.call.layer].append(x)

        def resolve(item: Any) -> Any:
            if isinstance(item, slice):
                bounds = map(resolve, (item.start, item.stop, item.step))
                return slice(*(x.value if isinstance(x, Masked) else x for x in bounds))
            if not isinstance(item, Source):
                return item
            if item.index is None:
                return made[item.call]
            if item.index >= len(results := flatten(made.get(item.call, ()))):
                raise ModelFileError(f"{item.call.layer}: it has no output number {item.index}")
            return results[item.index]

        self.last_training = training
        for call in calls_in_keras_order(network):
            if call.layer.class_name != "InputLayer":
                if self.saved.writer.training_outlasts_its_call:
                    training = self.last_training = bool(call.kwargs.get("training", self.last_training))
                args, kwargs = map_structure(resolve, (call.args, call.kwargs))
                made[call] = self.apply(
                    call.layer, *_as_keras_passes(self, call.layer, args, kwargs), training
                )
        return map_structure(resolve, network.outputs)

    def apply(self, layer: Layer, args: Sequence[Any], kwargs: dict[str, Any], training: bool) -> Any:
        kwargs = dict(kwargs)
        own = kwargs.pop("training", None)
        if own is not None and not self.saved.writer.predict_overrides_training:
            training = bool(own)
        args = map_structure(lambda x: Masked(x) if isinstance(x, Tensor) else x, tuple(args))
        if isinstance(layer, Network):
            results = self.walk(layer, _nested_inputs(layer, args, kwargs), training)
        elif layer in self.saved.code.layers:  # its own code casts its arguments and passes on masks
            entry = registry.look_up(registry.TRACED)
            assert entry is not None
            results = entry.lowering(LayerCall(self, layer, training=training), args, kwargs)
        else:
            results = _lower_call(LayerCall(self, layer, training=training), args, kwargs)
        if layer.name in self.wanted:  # it may return its argument, which other layers may read too
            results = map_structure(_distinct, results)
        self.results[layer].append(results)
        return results


def _distinct(result: Masked | None) -> Masked | None:
    return (
        replace(result, value=distinct(result.value))
        if result and isinstance(result.value, Tensor)
        else result
    )


def _as_keras_passes(
    walker: Walker, layer: Layer, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The arguments of a saved call, with constant arrays as tensors, and without masks that it turns off."""
    if is_operation(layer):
        return args, kwargs
    args, kwargs = map_structure(_as_tensor, (args, kwargs))
    writer = walker.saved.writer
    is_masked = any(isinstance(x, Masked) and x.mask is not None for x in flatten(args))
    if (
        is_masked and kwargs.get("mask", ...) is None and writer.mask_none_turns_mask_off
    ):  # to Keras 3, None is no choice
        if writer.standalone or isinstance(layer, Network):
            raise UnsupportedError(
                f"{layer}: it is called with mask=None, which turns the mask off only in part"
            )
        args = map_structure(lambda x: Masked(x.value, None, x.half) if isinstance(x, Masked) else x, args)
    return args, kwargs


def _as_tensor(item: Any) -> Any:
    if not isinstance(item, np.ndarray):
        return item
    return Masked(ops.constant(item, item.dtype.name if item.dtype.name in DTYPES else "float32"))


def _lower_call(call: LayerCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_replaced = replacement(call.layer, call.walker.custom_objects) is not None
    entry = registry.look_up(registry.REPLACED) if is_replaced else registry.find(call.layer)
    if entry is None:
        raise call.unsupported("it is not implemented in this place")
    given = [x for x in flatten((args, kwargs)) if isinstance(x, Masked)]
    moves_text = not entry.takes_text and any(isinstance(x.value, Text) for x in given)
    call.masks, call.keyword_masks = map_structure(
        lambda x: x.mask if isinstance(x, Masked) else None, (args, kwargs)
    )
    call.half, call.integers = _half_of_results(call, given), _integers_of(call)

    def unwrap(item: Any) -> Any:
        x = item.value if isinstance(item, Masked) else item
        if moves_text and isinstance(x, Text):
            return call.walker.stand_ins.tensor_for(x)
        is_cast = isinstance(x, Tensor) and x.is_float and _casts_floats(call)
        return ops.cast(x, call.integers or call.dtype) if is_cast else x

    values, keywords = map_structure(unwrap, (args, kwargs))
    try:
        results = entry.lowering(call, *values, **_accepted(call, entry, keywords))
    except FastInferError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise strings.refusal(call) if moves_text else _failure(call, (values, keywords), error) from error
    _refuse_unread_settings(call, entry)

    explicit = None if call.writer.passes_implicit_mask else keywords.get("mask")
    passed = explicit if isinstance(explicit, Tensor) and explicit.dtype == "bool" else call.mask

    def wrap(result: Any) -> Masked:
        if not isinstance(result, Masked):
            result = Masked(result, passed if entry.passes_mask else None)
        label([x for x in (result.value, result.mask) if isinstance(x, Tensor)], (call.layer.name,))
        if moves_text and isinstance(result.value, Tensor):
            result = Masked(call.walker.stand_ins.value_of(call, result.value))
        is_float32 = isinstance(result.value, Tensor) and result.value.dtype == "float32"
        return Masked(result.value, result.mask, (result.half or call.half) if is_float32 else None)

    return map_structure(wrap, results)


def _failure(call: LayerCall, arguments: Any, error: Exception) -> FastInferError:
    """A config is untrusted JSON, so a setting may have any value. But the lowering may be at fault too."""
    if isinstance(error, ShapeError):
        return call.malformed(f"its settings do not fit its inputs: {error}")
    tensors = [f"{x.dtype}{list(x.shape)}" for x in flatten(arguments) if isinstance(x, Tensor)]
    settings = {key: call.layer.config[key] for key in sorted(call.keys_read & call.layer.config.keys())}
    return call.unsupported(
        f"fastinfer cannot run it on {', '.join(tensors[:8]) or 'no tensor'} with the settings "
        f"{_BRIEF.repr(settings)}. If Keras can, this is a gap in fastinfer"
    )


def _half_of_results(call: LayerCall, given: list[Masked]) -> str | None:
    if not is_operation(call.layer):
        return call.policy if call.policy in HALVES else None
    halves = {x.half for x in given if isinstance(x.value, Tensor) and x.value.is_float}
    return halves.pop() if len(halves) == 1 else None


def _casts_floats(call: LayerCall) -> bool:
    """Ids and timestamps reach some layers in float64, whatever the layer's own dtype."""
    name = call.layer.class_name
    if call.writer.casts_floats_to_any_dtype:
        return not is_operation(call.layer) and name not in ("Hashing", "IntegerLookup")
    return not is_operation(call.layer) and not (name in _NOT_CASTING and "int" in call.policy)


def _integers_of(call: LayerCall) -> str | None:
    """Keras 3 casts floats to a layer's dtype even if that is no float. Keras 2 then leaves them alone."""
    if (
        not call.writer.casts_floats_to_any_dtype
        or is_operation(call.layer)
        or call.layer.class_name in _NOT_CASTING
    ):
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
        if key not in known and value is not None and not key.endswith(TRAINING_ONLY_SUFFIXES):
            raise call.unsupported(f"the setting {key}={value!r} is not implemented")


def _nested_inputs(network: Network, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments of a nested model, in the order, dtypes and ranks of its inputs."""
    layers = [source.call.layer for source in flatten(network.inputs)]
    given = args[0] if args else kwargs.get("inputs")
    if network.is_sequential and layers[0].config["batch_shape"] is None and not isinstance(given, Masked):
        return [given]  # its first layer says what it takes
    if isinstance(given, dict):  # it goes by name, and may have more entries than the model reads
        keys = sorted(network.inputs) if isinstance(network.inputs, dict) else [each.name for each in layers]
        given = [given[key] for key in keys] if set(keys) <= set(given) else given
    given, masks = flatten(given), flatten(kwargs.get("mask"))
    if len(given) != len(layers):
        raise ModelFileError(f"{network}: it takes {len(layers)} inputs, and gets {len(given)}")
    if not all(isinstance(x, Masked | None) for x in given):
        raise UnsupportedError(f"{network}: it is called on something that is no tensor")
    if len(masks) == len(given):
        given = [
            Masked(x.value, mask.value, x.half) if x and mask else x
            for x, mask in zip(given, masks, strict=True)
        ]
    return [x and _conformed(x, layer.config) for x, layer in zip(given, layers, strict=True)]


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
