"""`Model`: the object that users hold."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from fastinfer.api.arguments import holds_numbers, only_input
from fastinfer.api.foreign_arrays import as_array, refuse_gradient_tracking
from fastinfer.api.keras_only import KerasOnly
from fastinfer.api.layer_view import (
    LayerView,
    WeightView,
    one_of,
    shown_layers,
    summary_lines,
    tensors,
    weight_views,
)
from fastinfer.api.pipeline import Pipeline
from fastinfer.api.predict import predict
from fastinfer.api.shortcut import ExactShortcut, Shortcut
from fastinfer.errors import DeviceError, FastInferError, InputError, UnsupportedError
from fastinfer.formats import ModelFile
from fastinfer.lowering.feeds import Port
from fastinfer.lowering.lower import Derivative, Request
from fastinfer.lowering.support import refuse_unsupported
from fastinfer.runtime.batches import DEFAULT_BATCH_SIZE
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

    _again: Shortcut | None = None  # where the native shortcut has nothing to call, as on a GPU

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
        self._derived: dict[Derivative, Model] = {}  # those that share this model's weights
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
    def input(self) -> Any:
        """The one input, or all in their structure."""
        return tensors(self._built.lowered.inputs)

    @property
    def output(self) -> Any:
        return tensors(self._built.lowered.outputs)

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
        network = self._built.saved.network
        parts = network.layers[-1].inner["parts"] if self._built.saved.code.whole else None
        return [LayerView(self, layer) for layer in parts or shown_layers(network)]

    def get_layer(self, name: str | None = None, index: int | None = None) -> LayerView:
        return one_of(self.layers, name, index)

    def get_config(self) -> Any:
        from fastinfer.api.keras_config import config_of, document_of

        return config_of(document_of(self._described), self._described)

    def to_json(self, **options: Any) -> str:
        """The architecture, for Keras's `model_from_json`. `options` are those of `json.dumps`."""
        from fastinfer.api.keras_config import to_json

        return to_json(self._described, **options)

    @property
    def _described(self) -> ModelFile:
        if self._derivatives or self._chosen_outputs:
            raise UnsupportedError("no Keras config describes a derivative, or a model with chosen outputs")
        return self._unbuilt or self._built.saved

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

    @property
    def weights(self) -> list[WeightView]:
        return weight_views(self, range(len(self._built.weights)))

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
        self._share(copies)

    def _share(self, weights: list[NDArray[Any]]) -> None:
        with unforked, self._building:
            old = self._pipeline and self._pipeline.weights
            if self._unbuilt is not None:
                self._unbuilt = self._unbuilt.with_placed_weights(weights)
            if self._pipeline is not None:
                self._install(self._pipeline.with_weights(weights))
            for model in self._derived.values():
                if model._weights is old:  # or else it has been given weights of its own
                    model._share(weights)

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

    # Derivatives

    def jacobian(self, wrt: str | Sequence[str] | None = None) -> Model:
        """A model that gives the outputs y, and then each dy/dx as `GradientTape.batch_jacobian` does.

        `wrt` names the xs among the inputs and layers. By default, they are all inputs of floats.
        """
        return self._derive("jacobian", wrt)

    def gradient(self, wrt: str | Sequence[str] | None = None) -> Model:
        """A model that takes `[x, v]`, and gives y and `GradientTape.gradient(y, x, output_gradients=v)`."""
        return self._derive("gradient", wrt)

    def _derive(self, kind: str, wrt: str | Sequence[str] | None) -> Model:
        names = (wrt,) if isinstance(wrt, str) else tuple(wrt) if isinstance(wrt, list | tuple) else ()
        if wrt is not None and not (names and all(isinstance(name, str) for name in names)):
            raise InputError(f"wrt takes the name of an input or a layer, or a list of such, not {wrt!r}")
        step = Derivative(kind, names or None)
        with unforked, self._building:
            if step not in self._derived or self._derived[step]._weights is not self._built.weights:
                pipeline, model = self._built.derived(step), Model.__new__(Model)
                vars(model).update(vars(self), _unbuilt=None, _derived={}, _building=threading.RLock())
                model._derivatives = pipeline.request.derivatives
                model._install(pipeline)
                self._derived[step] = model
            return self._derived[step]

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
        format: Literal["c", "wheel"] = "c",
        target: str | None = None,
        cpu: str | None = None,
        version: str | None = None,
        cc: str | None = None,
    ) -> list[Path]:
        """Write the model as a C library, or as a wheel that needs only NumPy. Returns the files' paths."""
        from fastinfer.api.exporting import export
        from fastinfer.export.request import Export

        pipeline = self._built
        with unforked:
            return export(
                self, pipeline, Export.checked(Path(folder), name, target, cpu, cc), format, version
            )

    # Calls that the native shortcut passes on

    def _predict_any(self, x: Any, batch_size: Any, verbose: Any, steps: Any, callbacks: Any) -> Any:
        if callbacks:
            raise UnsupportedError("callbacks need Keras: loop over the batches with predict_on_batch")
        rows = DEFAULT_BATCH_SIZE if batch_size is None else batch_size
        if (again := self._again) and steps is None and (results := again(x, rows)) is not None:
            return results
        return predict(self._pipeline_for, x, batch_size, verbose, steps)

    def _predict_batch(self, x: Any, training: object = False) -> Any:
        if (again := self._again) and not training and (results := again(x)) is not None:
            return results
        pipeline = self._pipeline_for(x)
        pipeline, arrays = (pipeline.in_training() if training else pipeline).accept(x)
        return pipeline.structured(pipeline.run(arrays, None))

    def _call_any(self, x: Any, training: object, mask: Any) -> Any:
        refuse_gradient_tracking(x)
        if any(item is not None for item in flatten(mask)):
            raise UnsupportedError("a mask cannot be passed to the call: make it an input of the model")
        results = self._predict_batch(x, training)
        return map_structure(lambda y: y.view(Result) if type(y) is np.ndarray else y, results)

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
            executable, inputs, outputs = pipeline.shortcut()
            is_exact = pipeline.saved.network.is_subclassed
            self._set_shortcut(executable, inputs, outputs, is_exact)
            if not inputs:
                self._again = None
            elif is_exact:
                self._again = ExactShortcut(pipeline.engine, executable, inputs, outputs)
            else:
                self._again = None if executable else Shortcut(pipeline.engine, inputs, outputs)
