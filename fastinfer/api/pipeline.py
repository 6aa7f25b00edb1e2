"""A model's engine with all that rebuilds it: for other weights, other options or other kinds of call."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import field, replace
from typing import Any

import numpy as np

from fastinfer.api.arguments import arrays_for
from fastinfer.api.runner import Runner, on_the_host
from fastinfer.api.signature_calls import layouts_for
from fastinfer.api.variants import Variant, for_other_ranks, is_exact, other_dtypes, variants_for
from fastinfer.compiler import Build
from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import Layer, ModelFile, WeightKey, without_weights
from fastinfer.formats.traces import Whole
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import Derivative, Lowered, Request, lower
from fastinfer.runtime.engine import Engine
from fastinfer.runtime.native import Executable
from fastinfer.runtime.options import Options
from fastinfer.util.fork_lock import unforked
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record


class Pipeline(Record, Runner):
    lowered: Lowered
    saved: ModelFile  # without its weights
    request: Request
    weights: list[Array]  # in Keras's order
    positions: dict[WeightKey, int]  # in `weights`
    build: Build
    engine: Engine
    variants: dict[Hashable, Pipeline] = field(default_factory=dict)  # those that calls have needed so far
    impossible: set[Variant] = field(default_factory=set)

    @staticmethod
    def of(saved: ModelFile, request: Request, options: Options) -> Pipeline:
        request = replace(request, in_float64=options.precision == "float64")
        lowered, samples = lower(saved, request), None
        weights, positions = saved.list_weights(lowered.needs)
        if options.calibration is not None:
            options = replace(options, calibration=_samples(lowered, options.calibration))
            samples = lowered.prepare(options.calibration) if lowered.prepare else options.calibration
        used = [weights[positions[key]] for key in lowered.weights]
        build = Build.of(lowered.graph, used, options, samples)
        engine = build.engine(used)
        for index, value in lowered.first_states.items():
            engine.state.views[index][...] = value
        return Pipeline(lowered, without_weights(saved), request, weights, positions, build, engine)

    def with_weights(self, weights: list[Array]) -> Pipeline:
        variants = {key: each.with_weights(weights) for key, each in list(self.variants.items())}
        used = [weights[self.positions[key]] for key in self.lowered.weights]
        build = self.build.for_weights(used)
        engine = (
            build.refilled(self.engine, used)
            if build is self.build
            else build.engine(used, self.engine.state)
        )
        return self.having(weights=weights, build=build, engine=engine, variants=variants)

    def with_options(self, options: Options) -> Pipeline:
        """The same model with other options, and with a state of its own."""
        request = replace(self.request, in_float64=options.precision == "float64")
        lowered = self.lowered if request == self.request else lower(self.saved, request)
        used = self.weights_for(lowered)
        build = Build.of(lowered.graph, used, options, self.build.samples)
        return replace(
            self, lowered=lowered, request=request, build=build, engine=build.engine(used), variants={}
        )

    def weights_for(self, lowered: Lowered) -> list[Array]:
        """The weights in the order in which a graph of this model numbers them."""
        if placed := self.saved.placed_weights:  # another trace may read weights that the first did not
            self.positions.update(placed.positions(lowered.needs))
        if not self.positions.keys() >= set(lowered.weights):
            raise UnsupportedError("such inputs need other weights than the model has")
        return [self.weights[self.positions[key]] for key in lowered.weights]

    def positions_of(self, layer: Layer) -> list[int]:
        """Those of a layer's weights in `weights`."""
        layers = set(layer.walk())
        places = placed.places if (placed := self.saved.placed_weights) else {}
        found = {i for key, i in self.positions.items() if key.layer in layers}
        return sorted(found.union(*(places.get(x, ()) for x in layers)))

    @property
    def is_signature(self) -> bool:
        return bool((whole := self.saved.code.whole) and whole.is_signature)

    def accept(self, x: Any, on_host: bool = False) -> tuple[Pipeline, list[Array]]:
        """The arrays of a call, with the pipeline that takes them: this one, or one of its variants."""
        whole = None if self.request.derivatives else self.saved.code.whole
        if whole and whole.is_signature and (taken := self._for_layout(whole, x)):
            return taken[0].accept_as_is(taken[1], on_host)
        if self.saved.network.is_subclassed and (taker := self._for_subclass(x)) is not self:
            return taker.accept(x, on_host)
        try:
            return self.accept_as_is(x, on_host)
        except InputError:
            for variant, items in variants_for(
                self.saved.network, self.request.outputs, self.lowered.inputs, x
            ):
                with suppress(ModelFileError, UnsupportedError):  # its layers do not take such inputs either
                    return self._variant(variant).accept_as_is(items, on_host)
            raise

    def _for_layout(self, whole: Whole, x: Any) -> tuple[Pipeline, list[Any]] | None:
        """The pipeline for a call of a signature, with the inputs to give it."""
        refusal = None
        for shapes, items in layouts_for(whole, self.lowered.inputs, x):
            if shapes == [port.shape for port in flatten(self.lowered.inputs)]:
                return self, items
            try:
                return self._variant(Variant(input_shapes=tuple(enumerate(shapes)))), items
            except (ModelFileError, UnsupportedError) as error:
                refusal = InputError(f"the signature cannot be run on inputs of these shapes: {error}")
        if refusal:
            raise refusal
        return None

    def _for_subclass(self, x: Any) -> Pipeline:
        """The code of a subclassed model sees the ranks and dtypes that it is given."""
        ports, is_derived = flatten(self.lowered.inputs), bool(self.request.derivatives)
        if isinstance(x, Mapping) and (taker := self._for_keys(x)):
            return taker
        if not is_derived and (variants := for_other_ranks(self.lowered.inputs, x)):
            if taker := next(filter(None, map(self._if_possible, variants)), None):
                return taker
            self.arrays_for(x)  # its message has the shapes, unless only a last axis of size 1 differs
            raise InputError(f"the model's code was traced for the shapes {[port.shape for port in ports]}")
        others = other_dtypes(self.lowered.inputs, x)
        others = {i: array for i, array in others.items() if is_exact(ports[i]) or not is_derived}
        dtypes = tuple((i, "float32" if x.dtype.kind == "f" else x.dtype.name) for i, x in others.items())
        if others and (taker := self._if_possible(Variant(input_dtypes=dtypes))):
            return taker
        for i, array in others.items():
            if is_exact(ports[i]):
                require_same_values(ports[i], array)
        return self

    def _for_keys(self, x: Mapping[Any, Any]) -> Pipeline | None:
        """The code may look whether its dict has a key. None if `x` names the ports, or lacks one of them."""
        own = self.lowered.inputs
        if not isinstance(own, dict) or set(x) in (set(own), {port.name for port in flatten(own)}):
            return None
        if self.saved.code.live_model is None or self.request.derivatives:
            if x.keys() > own.keys():
                raise InputError(f"the model's code was traced for the keys {list(own)}, not for {list(x)}")
            return None
        if (keys := frozenset(x)) not in self.variants:
            from fastinfer.api.first_call import declared_by_call, with_inputs

            request = replace(self.request, input_shapes={}, input_dtypes={})
            try:
                with unforked:
                    saved = with_inputs(self.saved, request, *declared_by_call(self.saved, x))
            except UnsupportedError:
                if x.keys() > own.keys():
                    raise
                return None
            self.variants[keys] = replace(self, saved=saved)._lowered_for(request, self.build.options)
        return self.variants[keys]

    def _if_possible(self, variant: Variant) -> Pipeline | None:
        """None if the model's code is not at hand, or does not take such arrays."""
        if variant not in self.impossible:
            with suppress(ModelFileError, UnsupportedError):
                return self._variant(variant)
            self.impossible.add(variant)
        return None

    def _variant(self, variant: Variant) -> Pipeline:
        if variant not in self.variants:
            shapes = {**self.request.input_shapes, **dict(variant.input_shapes)}
            dtypes = {**self.request.input_dtypes, **dict(variant.input_dtypes)}
            request = replace(self.request, absent=variant.absent, input_shapes=shapes, input_dtypes=dtypes)
            self.variants[variant] = self._lowered_for(request, self.build.options)
        return self.variants[variant]

    def in_training(self) -> Pipeline:
        """The variant for `model(x, training=True)`."""
        if "training" not in self.variants:
            request = replace(self.request, training=True)
            self.variants["training"] = self._lowered_for(request, self.build.options)
        return self.variants["training"]

    def derived(self, derivative: Derivative) -> Pipeline:
        request = replace(self.request, derivatives=(*self.request.derivatives, derivative))
        options = self.build.options
        if options.precision == "int8":  # its ranges are those of activations, and would not fit their slopes
            options = replace(options, precision="float32", calibration=None)
        return self._lowered_for(request, options)

    def _lowered_for(self, request: Request, options: Options) -> Pipeline:
        """Another graph of the same model, with its weights and its state."""
        with unforked:
            lowered = lower(self.saved, request)
            if lowered.graph.signature(False).states != self.engine.state.specs:
                raise UnsupportedError("such a call needs another state than the model has")
            used = self.weights_for(lowered)
            build = Build.of(lowered.graph, used, options)
            engine = build.engine(used, self.engine.state)
        return replace(
            self, lowered=lowered, request=request, build=build, engine=engine, variants={}, impossible=set()
        )

    def shortcut(self) -> tuple[Executable | None, list[str] | None, list[str] | None]:
        """The code with the keys of dict inputs and outputs, if a call needs nothing of this class."""
        inputs, outputs = self.lowered.inputs, self.lowered.outputs
        if self.request.derivatives and isinstance(
            inputs, list
        ):  # a gradient's [x, v], which may be given flat
            inputs = flatten(inputs)
        is_plain = _is_flat(inputs) and _is_flat(outputs) and not self.lowered.prepare
        if not is_plain:
            return None, None, None
        input_keys = sorted(inputs) if isinstance(inputs, dict) else [port.name for port in flatten(inputs)]
        executable = self.engine.executable if self.rows_are_independent else None
        return executable, input_keys, sorted(outputs) if isinstance(outputs, dict) else None


def require_same_values(port: Port, array: Array) -> None:
    with np.errstate(invalid="ignore"):
        if not np.array_equal(array.astype(port.dtype), array):
            raise InputError(
                f"input {port.name!r}: the model's code was traced for {port.dtype}, which cannot hold "
                f"these values of {array.dtype}"
            )


def _samples(lowered: Lowered, given: Any) -> list[Array]:
    try:
        samples = [x.copy() for x in arrays_for(lowered.inputs, given, on_the_host)]
    except InputError as error:
        raise InputError(f"calibration: {error}") from None
    if not len(samples[0]):
        raise InputError("calibration: there are no samples")
    return samples


def _is_flat(ports: Any) -> bool:
    items = ports.values() if isinstance(ports, dict) else ports if isinstance(ports, list) else [ports]
    return all(isinstance(port, Port) and port.dtype != "float16" for port in items)
