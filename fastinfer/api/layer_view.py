"""A model's layers as Keras shows them, and its summary."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from numpy.typing import NDArray

from fastinfer.errors import UnsupportedError
from fastinfer.formats import Layer

if TYPE_CHECKING:
    from fastinfer.api.model import Model


class LayerView:
    """One layer of a model, to look at. It follows the model's `set_weights`."""

    def __init__(self, model: Model, layer: Layer) -> None:
        self.name, self._model, self._layer = layer.name, model, layer

    @property
    def output_shape(self) -> Any:
        """Of the layer's first call: a tuple, or a list of them."""
        shapes = self._shapes()
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def output(self) -> NoReturn:
        raise UnsupportedError(f"to get a layer's output, use fastinfer.load(path, outputs=[{self.name!r}])")

    def get_weights(self) -> list[NDArray[Any]]:
        return [weight.copy() for weight in self._model._built.weights_of(self._layer)]

    def count_params(self) -> int:
        return sum(weight.size for weight in self._model._built.weights_of(self._layer))

    def _shapes(self) -> list[tuple[int | None, ...]]:
        return [port.shape for port in self._model._built.lowered.results.get(self._layer, ())]

    def __repr__(self) -> str:
        return f"<fastinfer {self._layer}>"


def summary_lines(model: Model) -> Iterator[str]:
    rows = [("Layer (type)", "Output shape", "Parameters")]
    for view in model.layers:
        shapes = ", ".join(map(str, view._shapes()))
        rows.append((f"{view.name} ({view._layer.class_name})", shapes, f"{view.count_params():,}"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield f"Model: {model.name}"
    for name, shapes, count in rows:
        yield f"{name:{widths[0]}}  {shapes:{widths[1]}}  {count:>{widths[2]}}"
    yield f"Total parameters: {model.count_params():,}"
