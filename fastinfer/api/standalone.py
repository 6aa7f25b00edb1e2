"""A model without its compiler, as an exported wheel holds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastinfer.api.pipeline import Pipeline, require_same_values
from fastinfer.api.predict import predict
from fastinfer.api.runner import Runner
from fastinfer.api.signature_calls import layouts_for
from fastinfer.api.variants import other_dtypes
from fastinfer.errors import InputError
from fastinfer.export.in_wheel.native import Library
from fastinfer.runtime.compiled import Array, Compiled
from fastinfer.runtime.cpu_engine import NativeEngine
from fastinfer.util.fork_lock import register_hooks
from fastinfer.util.nest import flatten
from fastinfer.util.record import Record


class Ends(Record):
    inputs: Any
    outputs: Any
    prepare: Callable[[Sequence[Any]], list[Array]] | None
    pads_to_longest: bool


class Standalone(Runner):
    """Takes the calls that a `Pipeline` takes without compiling anything more."""

    def __init__(self, pipeline: Pipeline, compiled: Compiled) -> None:
        lowered, saved = pipeline.lowered, pipeline.saved
        self.lowered = Ends(lowered.inputs, lowered.outputs, lowered.prepare, lowered.pads_to_longest)
        self._compiled, self._is_subclassed = compiled, saved.network.is_subclassed
        self._is_signature = pipeline.is_signature
        self._whole = saved.code.whole if self._is_signature and not pipeline.request.derivatives else None

    @property
    def is_signature(self) -> bool:
        return self._is_signature

    def running_on(self, library: Library) -> Standalone:
        self.engine = NativeEngine(self._compiled, library, library.threads, None)
        register_hooks()
        return self

    def predict(self, x: Any, batch_size: Any, steps: Any) -> Any:
        return predict(lambda _: self, x, batch_size, False, steps)

    def predict_on_batch(self, x: Any) -> Any:
        return self.structured(self.run(self.accept(x)[1], None))

    def reset_states(self) -> None:
        self.engine.state.set([0] * len(self.engine.state.specs))

    def accept(self, x: Any, on_host: bool = False) -> tuple[Runner, list[Array]]:
        ports = flatten(self.lowered.inputs)
        layouts = list(layouts_for(self._whole, self.lowered.inputs, x)) if self._whole else []
        for shapes, items in layouts:
            if shapes == [port.shape for port in ports]:
                return self.accept_as_is(items, on_host)
        if layouts:
            raise InputError(f"the signature was exported for the shapes {[port.shape for port in ports]}")
        for i, array in other_dtypes(self.lowered.inputs, x).items() if self._is_subclassed else ():
            require_same_values(ports[i], array)
        return self.accept_as_is(x, on_host)
