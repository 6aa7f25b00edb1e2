"""`Model`: the object that users hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from numpy.typing import NDArray

from fastinfer.errors import FastInferError, InputError, UnsupportedError
from fastinfer.formats import SavedModel, flatten, map_structure
from fastinfer.layers import Port, refuse_unsupported
from fastinfer.runtime.arguments import arrays_for, as_array, positive_or_none
from fastinfer.runtime.engine import Settings
from fastinfer.runtime.native import Predictor
from fastinfer.runtime.pipeline import Pipeline

_DEFAULT_BATCH_SIZE = 32  # Keras's


class Model(Predictor):
    """A compiled Keras model. Get one from `fastinfer.load` or `fastinfer.from_keras`.

    `predict`, `predict_on_batch` and calling it come from the native base class. Any number of threads
    may use one model at once.
    """

    def __init__(self, saved: SavedModel, outputs: Sequence[str] | None, settings: Settings) -> None:
        self.name, self._generation = saved.network.name, saved.writer.generation
        self._settings, self._chosen_outputs = settings, outputs
        self._pipeline: Pipeline | None = None
        self._unbuilt: SavedModel | None = None
        if all(source.call.layer.config["batch_shape"] for source in flatten(saved.network.inputs)):
            self._build(saved, None)
        else:  # as in Keras, such a model takes its shape from the first call
            refuse_unsupported(saved.network)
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
        return sum(weight.size for weight in self._built.weights)

    def summary(self, *, print_fn: Callable[[str], object] = print) -> None:
        """Print each layer with its output shape and its number of parameters."""
        lowered = self._built.lowered
        rows = [("Layer (type)", "Output shape", "Parameters")]
        for layer in self._built.layers:
            specs = [
                spec for each in layer.walk() if each in lowered.needs for spec in lowered.needs[each].weights
            ]
            shapes = ", ".join(str(port.shape) for port in lowered.results.get(layer, ()))
            rows.append(
                (f"{layer.name} ({layer.class_name})", shapes, f"{sum(math.prod(x.shape) for x in specs):,}")
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print_fn(f"Model: {self.name}")
        for name, shapes, count in rows:
            print_fn(f"{name:{widths[0]}}  {shapes:{widths[1]}}  {count:>{widths[2]}}")
        print_fn(f"Total parameters: {self.count_params():,}")

    def __repr__(self) -> str:
        return f"<fastinfer.Model {self.name!r}>"

    # Weights and state

    def get_weights(self) -> list[NDArray[Any]]:
        """Copies of the weights, in Keras's order."""
        return [weight.copy() for weight in self._built.weights]

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Replace all weights. Calls that are under way finish with the old ones."""
        old = self._built
        given = [as_array("weights", weight) for weight in weights]
        expected, found = [x.shape for x in old.weights], [x.shape for x in given]
        if found != expected or any(x.dtype.kind not in "fiub" for x in given):
            raise InputError(f"set_weights: expected numbers in the shapes {expected}, but got {found}")
        copies = [new.astype(like.dtype) for new, like in zip(given, old.weights, strict=True)]
        self._install(old.with_weights(copies))

    def reset_states(self) -> None:
        """Set the state of stateful recurrent layers back to zero."""
        if self._pipeline is not None:
            self._pipeline.engine.reset_states()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a fastinfer model cannot be pickled or copied: load the file in each process")

    # Calls that the native shortcut passes on

    def _predict_any(self, x: Any, batch_size: int | None, steps: int | None) -> Any:
        batch_size, steps = positive_or_none("batch_size", batch_size), positive_or_none("steps", steps)
        pipeline, arrays = self._prepare(x)
        if steps is not None:
            batch_size = batch_size or -(-len(arrays[0]) // steps)
            arrays = [array[: steps * batch_size] for array in arrays]
        return pipeline.run(arrays, batch_size or _DEFAULT_BATCH_SIZE)

    def _predict_batch(self, x: Any, training: object = False) -> Any:
        if training:
            raise UnsupportedError("fastinfer only infers: training=True needs Keras")
        pipeline, arrays = self._prepare(x)
        return pipeline.run(arrays, None)

    def _prepare(self, x: Any) -> tuple[Pipeline, list[NDArray[Any]]]:
        if (saved := self._unbuilt) is not None:
            sizes = as_array(self.name, x).shape[1:]
            try:
                self._build(saved, (None, *[None] * len(sizes[:-1]), *sizes[-1:]))
            except FastInferError:  # some layer, such as Dense after Flatten, needs the other sizes too
                self._build(saved, (None, *sizes))
        return self._built, arrays_for(self._built.lowered.inputs, x)

    # For the command line

    def _kernels(self) -> list[tuple[str, tuple[str, ...]]]:
        """Each launch's kernel, and the layers whose work it does."""
        return [(x.kernel.name, x.layers) for x in self._built.engine.build.plan.general.program.launches()]

    def _profile(self, x: Any, seconds: float = 0.5) -> list[tuple[str, tuple[str, ...], float]]:
        pipeline, arrays = self._prepare(x)
        times = pipeline.engine.profile(pipeline.encode(arrays), seconds)
        launches = pipeline.engine.build.plan.launches()
        return [(x.kernel.name, x.layers, time) for x, time in zip(launches, times, strict=True) if time]

    # Building

    @property
    def _built(self) -> Pipeline:
        if self._pipeline is None:
            raise InputError("the file records no input shape, so this is known only after the first predict")
        return self._pipeline

    def _build(self, saved: SavedModel, input_shape: tuple[int | None, ...] | None) -> None:
        self._install(Pipeline.build(saved, self._chosen_outputs, input_shape, self._settings))
        self._unbuilt = None

    def _install(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._set_shortcut(*pipeline.shortcut())
