"""A model's layers, tensors and weights as Keras shows them, and its summary."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import Layer, Network, Source
from fastinfer.lowering.feeds import Port
from fastinfer.util.nest import flatten, map_structure

if TYPE_CHECKING:
    from fastinfer.api.model import Model


class _Shape(tuple[int | None, ...]):
    """A tuple that also answers as Keras 2's `TensorShape` does."""

    def as_list(self) -> list[int | None]:
        return list(self)


def tensors(ports: Any) -> Any:
    """What stands for Keras's symbolic tensors. A list of one is its item."""
    shown = map_structure(lambda port: replace(port, shape=_Shape(port.shape)), ports)
    return shown[0] if isinstance(shown, list) and len(shown) == 1 else shown


class WeightView:
    """One weight of a model, to look at. It follows the model's `set_weights`."""

    def __init__(self, model: Model, position: int, layer_name: str, name: str) -> None:
        self._model, self._position = model, position
        self.path = f"{layer_name}/{name}"
        self.name = name if model._generation >= 3 else f"{self.path}:0"
        self.shape, self.dtype = _Shape(self._array.shape), self._array.dtype.name

    @property
    def _array(self) -> NDArray[Any]:
        return self._model._built.weights[self._position]

    def numpy(self) -> NDArray[Any]:
        return self._array.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.array(self._array, dtype)

    def __repr__(self) -> str:
        return f"<fastinfer weight {self.path} {self.dtype}{list(self.shape)}>"


def weight_views(model: Model, positions: Iterable[int]) -> list[WeightView]:
    names = {i: (key.layer.name, key.name) for key, i in model._built.positions.items()}
    return [WeightView(model, i, *names.get(i, (model.name, f"weight_{i}"))) for i in positions]


class LayerView:
    """One layer of a model, to look at. It follows the model's `set_weights`."""

    def __init__(self, model: Model, layer: Layer, parent: LayerView | None = None) -> None:
        self.name, self.trainable = layer.name, layer.trainable
        self._model, self._layer, self._parent = model, layer, parent

    @property
    def output_shape(self) -> Any:
        """Of the layer's first call: a tuple, or a list of them."""
        shapes = self._shapes()
        return shapes[0] if len(shapes) == 1 else shapes

    @property
    def output(self) -> Any:
        """Of its first call. To compute it, use `fastinfer.load(path, outputs=[layer.name])`."""
        return tensors(self._ports(self._layer))

    @property
    def input(self) -> Any:
        """The tensors among the arguments of its first call."""
        network = self._parent._layer if self._parent else self._model._built.saved.network
        calls = network.calls if isinstance(network, Network) else []
        call = next((each for each in calls if each.layer is self._layer), None)
        sources = [x for x in flatten([call.args, call.kwargs]) if isinstance(x, Source)] if call else []
        ports = [(self._ports(x.call.layer), x.index) for x in sources]
        return tensors([x for each, i in ports for x in (each if i is None else each[i : i + 1])])

    @property
    def weights(self) -> list[WeightView]:
        return weight_views(self._model, self._model._built.positions_of(self._layer))

    def get_weights(self) -> list[NDArray[Any]]:
        return [weight.numpy() for weight in self.weights]

    def count_params(self) -> int:
        built = self._model._built
        return sum(built.weights[i].size for i in built.positions_of(self._layer))

    def get_config(self) -> Any:
        from fastinfer.api.keras_config import config_of

        return config_of(self._entry(), self._model._built.saved)

    @property
    def layers(self) -> list[LayerView]:
        """Those of a nested model."""
        if not isinstance(self._layer, Network):
            raise AttributeError(f"{self._layer} is no model, so it has no layers")
        return [LayerView(self._model, layer, self) for layer in shown_layers(self._layer)]

    def get_layer(self, name: str | None = None, index: int | None = None) -> LayerView:
        return one_of(self.layers, name, index)

    def _entry(self) -> dict[str, Any]:
        from fastinfer.api.keras_config import document_of, entry_within

        return entry_within(
            self._parent._entry() if self._parent else document_of(self._model._built.saved), self.name
        )

    def _ports(self, layer: Layer) -> list[Port]:
        if (ports := self._model._built.lowered.results.get(layer)) is None:
            raise UnsupportedError(f"{layer}: fastinfer does not compute it as a layer of its own")
        return ports

    def _shapes(self) -> list[tuple[int | None, ...]]:
        return [port.shape for port in self._model._built.lowered.results.get(self._layer, ())]

    def __repr__(self) -> str:
        return f"<fastinfer {self._layer}>"


def shown_layers(network: Network) -> list[Layer]:
    """Keras hides the input layer of a Sequential."""
    return [x for x in network.layers if not (network.is_sequential and x.class_name == "InputLayer")]


def one_of(layers: Sequence[LayerView], name: str | None, index: int | None) -> LayerView:
    if name is None and index is not None and -len(layers) <= index < len(layers):
        return layers[index]
    if index is None and (named := [layer for layer in layers if layer.name == name]):
        return named[0]
    raise InputError(f"get_layer takes one of the names {[x.name for x in layers]}, or an index to them")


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
