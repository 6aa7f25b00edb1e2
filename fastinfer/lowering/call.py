"""What a lowering sees of its layer: settings, weights, masks and the Keras that wrote it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field
from typing import TYPE_CHECKING, Any

import numpy as np

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats import Layer, OtherLayout, WeightSpec, Writer
from fastinfer.graph import ops
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim
from fastinfer.graph.tensor import Tensor
from fastinfer.util.record import Record

if TYPE_CHECKING:
    from fastinfer.lowering.walker import Walker

_REQUIRED: Any = object()


class Masked(Record, frozen=False):
    """What flows between layers: a value with the Keras mask that rides on it."""

    value: Any  # a `Tensor`, but for `Text` and recurrent cells
    mask: Tensor | None = None  # booleans, over the leading axes
    half: str | None = None  # "float16" or "bfloat16" if Keras holds it so. Here it is float32 throughout


class LayerCall(Record, frozen=False):
    walker: Walker
    layer: Layer
    masks: tuple[Any, ...] = ()  # the implicit masks of the positional arguments, in their structure
    keyword_masks: dict[str, Any] = field(default_factory=dict)
    training: bool = False  # as in `model(x, training=True)`, or saved so, which holds in `predict` too
    half: str | None = None  # that of the float results, as in `Masked`
    integers: str | None = None  # the layer's dtype, if Keras 3 computes it in integers or booleans
    keys_read: set[str] = field(default_factory=set)
    rules: Writer | None = None  # if an operation is to mean what it does in another Keras than the file's

    @property
    def writer(self) -> Writer:
        return self.rules or self.walker.saved.writer

    @property
    def is_from_tensorflow(self) -> bool:
        """Whether the file shows that backend. Keras 3 does not name it in a .keras file."""
        return self.writer.backend == "tensorflow" or self.writer.is_tf_keras

    @property
    def mask(self) -> Any:
        """The implicit mask of the first argument."""
        return self.masks[0] if self.masks else None

    def setting(self, key: str, default: Any = _REQUIRED) -> Any:
        self.keys_read.add(key)
        if default is _REQUIRED and key not in self.layer.config:
            raise self.malformed(f"its config lacks {key!r}")
        return self.layer.config.get(key, default)

    def number(self, key: str, default: Any = _REQUIRED) -> float:
        """A setting that is one number. Some versions of Keras wrote those as arrays."""
        value = self.setting(key, default)
        return float(np.asarray(value["value"] if isinstance(value, dict) else value).item())

    def choice(self, key: str, allowed: Sequence[Any], default: Any = _REQUIRED) -> Any:
        """A setting of which only some values are implemented."""
        value = self.setting(key, default)
        if value not in allowed:
            raise self.unsupported(f"{key}={value!r} is not implemented, only {list(allowed)}")
        return value

    @property
    def policy(self) -> str:
        """The dtype in which Keras computes this layer."""
        return str(self.layer.config.get("dtype") or "float32").removeprefix("mixed_")

    @property
    def dtype(self) -> str:
        """The float dtype in which the graph computes this layer."""
        return "float64" if self.policy == "float64" else "float32"

    def require_floats(self) -> None:
        """For a layer whose weights, constants or results Keras would cut to integers."""
        if self.integers:
            raise self.unsupported(f"computing it in {self.integers} is not implemented")

    def require_float_input(self, x: Tensor) -> None:
        """For a layer that casts its results back to the dtype of its input."""
        if not x.is_float:
            raise self.unsupported(f"Keras cuts its results to {x.dtype}: cast its input to floats")

    def floats(self, x: Tensor) -> Tensor:
        """Integers and booleans too in the layer's float dtype. Float arguments already are."""
        return ops.cast(x, self.dtype)

    def with_preprocessing_mask(self, y: Tensor) -> Masked:
        """`y` with the first argument's mask, for the layers that dropped it in Keras 2."""
        return Masked(y, self.mask if self.writer.preprocessing_passes_masks else None)

    def uniform(self, shape: Sequence[Dim]) -> Tensor:
        """Noise in [0, 1), new at each `predict` and independent of all other noise in the model."""
        self.walker.noise_streams += 1
        return self.floats(ops.uniform(tuple(shape), self.walker.noise_streams))

    def weight(
        self, name: str, shape: Sequence[Dim], trainable: bool = True, folder: str = "", dtype: str = ""
    ) -> Tensor:
        """The layer's next weight. Ask for all, used or not, in the order in which Keras makes them."""
        sizes = tuple(dim for dim in shape if isinstance(dim, int) and dim >= 0)
        if len(sizes) != len(shape):
            raise self.malformed(f"its {name} would have the shape {list(shape)}")
        if not dtype:
            self.require_floats()
        return self.walker.weight(self.layer, WeightSpec(name, sizes, trainable, folder), dtype or self.dtype)

    def accept(self, layout: OtherLayout) -> None:
        """Allow the file to hold this layer's weights in another layout."""
        self.walker.needs[self.layer].other_layouts.append(layout)

    def state(self, shape: Sequence[int]) -> Tensor:
        """An array that lasts from one `predict` to the next. Give its next value to `update`."""
        state = Tensor(p.State(len(self.walker.updates)), (), tuple(shape), self.dtype)
        self.walker.updates[state] = state
        return state

    def update(self, state: Tensor, value: Tensor) -> None:
        self.walker.updates[state] = ops.broadcast_to(value, state.shape)

    def apply(self, inner: Layer, *args: Any, **kwargs: Any) -> Any:
        """Call a wrapped layer or model. Arguments may be `Masked`; the results all are."""
        return self.walker.apply(inner, args, kwargs, self.training)

    def unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(f"{self.layer}: {reason}")

    def malformed(self, reason: str) -> ModelFileError:
        return ModelFileError(f"{self.layer}: {reason}")


def axis_list(axes: Any) -> list[Any]:
    """A setting that names one axis, several or none."""
    return [] if axes is None else list(axes) if isinstance(axes, list | tuple) else [axes]
