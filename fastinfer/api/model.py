"""`Model`: the object that users hold."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.api.arguments import holds_numbers, only_input
from fastinfer.api.foreign_arrays import as_array
from fastinfer.api.keras_only import KerasOnly
from fastinfer.api.layer_view import LayerView, summary_lines
from fastinfer.api.pipeline import Pipeline
from fastinfer.api.predict import predict
from fastinfer.errors import DeviceError, FastInferError, InputError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import Derivative, Request
from fastinfer.lowering.support import refuse_unsupported
from fastinfer.runtime.cpu_engine import CpuEngine
from fastinfer.runtime.native import Predictor
from fastinfer.runtime.options import Options
from fastinfer.runtime.result import Result
from fastinfer.util.fork_lock import unforked
from fastinfer.util.nest import flatten, map_structure

if TYPE_CHECKING:
    from fastinfer.api.stream import Stepper, Stream

Shape = tuple[int | None, ...]


class Model(Predictor, KerasOnly):
    """A compiled Keras model. Get one from `fastinfer.load` or `fastinfer.from_keras`.

    `predict`, `predict_on_batch` and calling it come from the native base class. Any number of threads
    may use one model at once.
    """

    def __init__(
        self,
        saved: ModelFile,
        outputs: list[str] | None,
        options: Options,
        input_shape: Shape | None = None,
        derivatives: Sequence[tuple[str, tuple[str, ...] | None]] = (),
    ) -> None:
        self.name, self._generation = saved.network.name, saved.writer.generation
        self._options, self._chosen_outputs = options, outputs
        self._derivatives = tuple(Derivative(*each) for each in derivatives)
        self._pipeline: Pipeline | None = None
        self._unbuilt: ModelFile | None = None
        self._found_input_shape: Shape | None = None
        self._stepper: tuple[Pipeline, Stepper] | None = None
        self._building = threading.RLock()
        shapes = [source.call.layer.config["batch_shape"] for source in flatten(saved.network.inputs)]
        if input_shape or (shapes and all(shapes)):
            self._build(saved, input_shape)
        else:  # as in Keras, such a model takes its inputs from the first call
            refuse_unsupported(saved, options.custom_objects)
            saved.detach()
            self._unbuilt = saved

    # Describing

    @property
    def inputs(self) -> list[Port]:
        """Each input's `name`, `shape` and `dtype`, in the order in which a list gives them."""
        return flatten(self._built.lowered.inputs)

    @property
    def outputs(self) -> list[Port]:
        return flatten(self._built.lowered.outputs)

    @property
    def input_names(self) -> list[str]:
        return [port.name for port in self.inputs]

    @property
    def output_names(self) -> list[str]:
        return [port.name for port in self.outputs]

    @property
    def input_shape(self) -> Any:
        """A tuple, with None for open sizes; or a list or dict of them."""
        return self._shapes(self._built.lowered.inputs)

    @property
    def output_shape(self) -> Any:
        return self._shapes(self._built.lowered.outputs)

    def _shapes(self, ports: Any) -> Any:
        if self._generation >= 3:  # Keras 3 lists the shapes even of a dict
            ports = flat if len(flat := flatten(ports)) > 1 else flat[0]
        return map_structure(lambda port: port.shape, ports)

    def count_params(self) -> int:
        return sum(weight.size for weight in self._weights)

    @property
    def layers(self) -> list[LayerView]:
        network = self._built.saved.network  # Keras hides the input layer of a Sequential
        shown = (x for x in network.layers if not (network.is_sequential and x.class_name == "InputLayer"))
        parts = network.layers[-1].inner["parts"] if self._built.saved.code.whole else None
        return [LayerView(self, layer) for layer in parts or shown]

    def get_layer(self, name: str | None = None, index: int | None = None) -> LayerView:
        layers = self.layers
        if name is None and index is not None and -len(layers) <= index < len(layers):
            return layers[index]
        if index is None and (named := [layer for layer in layers if layer.name == name]):
            return named[0]
        raise InputError(f"get_layer takes one of the names {[x.name for x in layers]}, or an index to them")

    def summary(
        self, line_length: object = None, *, print_fn: Callable[[str], object] | None = None, **layout: object
    ) -> None:
        """Print each layer with its output shape and its number of parameters, in one fixed layout."""
        for line in summary_lines(self):
            (print_fn or print)(line)

    def __repr__(self) -> str:
        return f"<fastinfer.Model {self.name!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        pickling = import_module("fastinfer.pickling")  # which imports this module
        return pickling.restore, (pickling.VERSION, pickling.contents_of(self))

    # Weights and state

    def get_weights(self) -> list[NDArray[Any]]:
        """Copies of the weights, in Keras's order."""
        return [weight.copy() for weight in self._weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace all weights. Calls that are under way finish with the old ones."""
        old = self._weights
        given = [as_array("weights", weight) for weight in weights]
        expected, found = [x.shape for x in old], [x.shape for x in given]
        if found != expected:
            raise InputError(f"set_weights: expected numbers in the shapes {expected}, but got {found}")
        if others := [x.dtype for x in given if not holds_numbers(x)]:
            raise InputError(f"set_weights: expected numbers, but got an array of {others[0]}")
        copies = [new.astype(like.dtype) for new, like in zip(given, old, strict=True)]
        with unforked, self._building:
            if self._unbuilt is not None:
                self._unbuilt = self._unbuilt.with_placed_weights(copies)
            if self._pipeline is not None:
                self._install(self._pipeline.with_weights(copies))

    @property
    def _weights(self) -> list[NDArray[Any]]:
        if (saved := self._unbuilt) is not None and (placed := saved.placed_weights):
            return [array.read() for array in placed.stored]
        return self._built.weights

    def reset_states(self) -> None:
        """Set the state of stateful recurrent layers back to zero."""
        if self._pipeline is not None:
            state = self._pipeline.engine.state
            state.set([0] * len(state.specs))

    # Other ways to run

    def stream(self) -> Stream:
        """A new stream, which runs the model along axis 1 piece by piece, with the weights of this moment."""
        from fastinfer.api.stream import Stepper, Stream

        pipeline, known = self._built, self._stepper
        if known is None or known[0] is not pipeline:
            with unforked:
                self._stepper = known = pipeline, Stepper.of(pipeline)
        return Stream(known[1])

    def as_numba(self) -> Any:
        """A function for `numba.njit` code: `f(*inputs)` or `f(*inputs, *results)`. It keeps its weights."""
        from fastinfer.export.numba_function import numba_function

        engine, ports = self._built.engine, self.inputs + self.outputs
        if not isinstance(engine, CpuEngine):
            raise DeviceError("as_numba needs a model on the CPU")
        if engine.state.specs or self._built.lowered.prepare or any(x.dtype == "float16" for x in ports):
            raise UnsupportedError(
                "as_numba takes no model that is stateful, reads text or has float16 ports"
            )
        return numba_function(engine, self._built.build.draws_noise)

    def export(
        self,
        folder: str | os.PathLike[str],
        *,
        name: str = "model",
        target: str | None = None,
        cpu: str | None = None,
        cc: str | None = None,
    ) -> list[Path]:
        """Write a C header, an object file and libraries that hold the model, and return their paths."""
        from fastinfer.export.library import export

        lowered, build = self._built.lowered, self._built.build
        with unforked:
            return export(
                lowered, build, self._built.weights_for(lowered), Path(folder), name, target, cpu, cc
            )

    # Calls that the native shortcut passes on

    def _predict_any(self, x: Any, batch_size: Any, verbose: Any, steps: Any, callbacks: Any) -> Any:
        if callbacks:
            raise UnsupportedError("callbacks need Keras: loop over the batches with predict_on_batch")
        return predict(self._pipeline_for, x, batch_size, verbose, steps)

    def _predict_batch(self, x: Any) -> Any:
        pipeline, arrays = self._pipeline_for(x).accept(x)
        return pipeline.structured(pipeline.run(arrays, None))

    def _call_any(self, x: Any, training: object, mask: Any) -> Any:
        if training:
            raise UnsupportedError("fastinfer only infers: training=True needs Keras")
        if any(item is not None for item in flatten(mask)):
            raise UnsupportedError("a mask cannot be passed to the call: make it an input of the model")
        return map_structure(lambda y: y.view(Result) if type(y) is np.ndarray else y, self._predict_batch(x))

    def _pipeline_for(self, x: Any) -> Pipeline:
        if self._unbuilt is not None:
            with unforked, self._building:
                if self._unbuilt is not None:
                    self._build_for(self._unbuilt, x)
        return self._built

    # For the command line

    def _kernels(self) -> list[tuple[str, tuple[str, ...]]]:
        return self._built.build.kernels()

    def _profile(self, x: Any, seconds: float = 0.5) -> list[tuple[str, tuple[str, ...], float]]:
        pipeline = self._pipeline_for(x)
        arrays = pipeline.encode(pipeline.arrays_for(x))
        return pipeline.build.profile(pipeline.weights_for(pipeline.lowered), arrays, seconds)

    # Building

    @property
    def _built(self) -> Pipeline:
        if self._pipeline is None:
            with unforked, self._building:
                self._pipeline = self._pipeline or self._as_keras_remembers()
        return self._pipeline

    def _as_keras_remembers(self) -> Pipeline:
        """A subclassed model that has had no call yet. It will still take its inputs from the first."""
        if (saved := self._unbuilt) is None or not saved.network.is_subclassed:
            raise InputError("the file records no input shape, so this is known only after the first predict")
        from fastinfer.api.first_call import declared_by_keras, with_inputs

        try:
            saved = with_inputs(saved, self._request(), *declared_by_keras(saved))
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}\nIf its inputs are not floats, call predict once first."
            ) from error
        return Pipeline.of(saved, self._request(), self._options)

    def _request(self, input_shape: Shape | None = None) -> Request:
        shapes = {0: input_shape} if input_shape else {}
        return Request(
            self._chosen_outputs, self._options.custom_objects, shapes, derivatives=self._derivatives
        )

    def _build_for(self, saved: ModelFile, x: Any) -> None:
        if saved.network.is_subclassed:
            from fastinfer.api.first_call import declared_by_call, with_inputs

            self._build(with_inputs(saved, self._request(), *declared_by_call(saved, x)), None)
            return
        sizes = as_array(self.name, only_input(x)).shape[1:]
        try:
            self._build(saved, (None, *[None] * len(sizes[:-1]), *sizes[-1:]))
        except FastInferError:  # some layer, such as Dense after Flatten, needs the other sizes too
            self._build(saved, (None, *sizes))

    def _build(self, saved: ModelFile, input_shape: Shape | None) -> None:
        with unforked:
            pipeline = Pipeline.of(saved, self._request(input_shape), self._options)
        self._pipeline, self._found_input_shape, self._unbuilt = pipeline, input_shape, None
        self._install(pipeline)

    def _install(self, pipeline: Pipeline) -> None:
        """Call it under `_building`, or two threads could give the shortcut other weights than the rest."""
        self._pipeline, self._stepper = pipeline, None
        if self._unbuilt is None:
            self._set_shortcut(*pipeline.shortcut())
