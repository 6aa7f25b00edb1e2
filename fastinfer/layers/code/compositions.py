"""The functions of TensorFlow and Keras that only code can name, built from the table of operations."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from fastinfer.graph import ops
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.code.applying import Untranslatable, apply, known_shape, tensorflow_rules
from fastinfer.layers.normalization import KERAS_EPSILON
from fastinfer.layers.operations.operands import tensor
from fastinfer.lowering.call import LayerCall
from fastinfer.util.nest import flatten

_CAFFE_MEAN, _TORCH_MEAN, _TORCH_STD = (
    (103.939, 116.779, 123.68),
    (0.485, 0.456, 0.406),
    (0.229, 0.224, 0.225),
)


def _run(name: str, call: LayerCall, *operands: Any, **settings: Any) -> Any:
    return apply(call, tensorflow_rules(call), name, *operands, **settings)


def image_data_format(call: LayerCall) -> str:
    """Keras's global setting. A file does not record it, but its layers show if it was changed."""
    if any(x.config.get("data_format") == "channels_first" for x in call.walker.saved.network.walk()):
        raise Untranslatable(
            "it uses Keras's global image_data_format, which the file does not record, and other layers "
            "are channels_first"
        )
    return "channels_last"


def floatx(call: LayerCall) -> str:
    if call.layer.config.get("dtype") in ("float16", "bfloat16", "float64"):
        raise Untranslatable(
            f"it uses Keras's global floatx, which the file does not record, in a layer of {call.policy}"
        )
    return "float32"


def dtype_of(call: LayerCall, x: Tensor) -> str:
    if x.dtype == "float32" and call.policy in ("float16", "bfloat16"):
        raise Untranslatable("in half precision, only the `dtype` of the layer's input is known")
    return x.dtype


def constant(call: LayerCall, value: Any, dtype: str | None = None, shape: Any = None) -> Any:
    if any(isinstance(x, Tensor) for x in flatten(value)) or dtype in ("float16", "bfloat16"):
        x = _run("cast", call, value, dtype=dtype)
    else:
        x = tensor(value, dtype)  # at once, or a float64 would be rounded on its way
    return x if shape is None else _run("reshape" if x.rank else "broadcast_to", call, x, shape)


def batch_dot(call: LayerCall, x: Tensor, y: Tensor, axes: Any = None) -> Any:
    given = [axes] * 2 if isinstance(axes, int) else axes
    first, second = given or (x.rank - 1, max(y.rank - 2, 1))
    # The older function was a matmul. It agrees for plain axes of vectors and matrices.
    is_plain = min(first, second) > 0 and max(x.rank, y.rank) <= 3 and (given or y.rank == 3)
    if not call.writer.surely_runs_on_tensorflow_2 and not is_plain:
        raise Untranslatable("batch_dot changed around Keras 2.3 for negative axes and more than three axes")
    first, second = ops.normal_axis(first, x.rank), ops.normal_axis(second, y.rank)
    if not (first and second):
        raise Untranslatable("batch_dot cannot sum over the batch")
    of_x, of_y = ascii_lowercase[: x.rank], ["a", *ascii_uppercase[1 : y.rank]]
    of_y[second] = of_x[first]
    kept = (of_x + "".join(of_y[1:])).replace(of_x[first], "")
    product = _run("einsum", call, f"{of_x},{''.join(of_y)}->{kept}", x, y)
    return ops.expand_dims(product, 1) if product.rank == 1 else product


def where_by_rows(call: LayerCall, condition: Any, x: Any = None, y: Any = None) -> Any:
    """TensorFlow 1's `where`, in which the condition covers the first axes."""
    chosen = tensor(condition)
    missing = 0 if x is None else tensor(x).rank - chosen.rank
    return _run("where", call, ops.reshape(chosen, (*chosen.shape, *[1] * missing)), x, y)


def switch(call: LayerCall, condition: Any, x: Any, y: Any) -> Any:
    chosen = tensor(condition, "bool")
    if chosen.rank != 1 or tensor(x).rank == 1:
        return where_by_rows(call, chosen, x, y)
    if call.writer.standalone or not call.writer.surely_runs_on_tensorflow_2:
        raise Untranslatable("TensorFlow 1 and 2 broadcast a vector as the condition of switch differently")
    return _run("where", call, chosen, x, y)


def in_train_phase(call: LayerCall, x: Any, alt: Any, training: Any = None) -> Any:
    if not isinstance(training, int | None) or (training is None and call.training):
        raise Untranslatable("the learning phase of in_train_phase is in doubt")
    return x if training else alt


def backend_mean(call: LayerCall, x: Any, **settings: Any) -> Any:
    x = tensor(x)
    return _run("mean", call, ops.cast(x, floatx(call)) if x.dtype == "bool" else x, **settings)


def backend_l2_normalize(call: LayerCall, x: Any, axis: Any) -> Any:
    epsilon = KERAS_EPSILON if call.writer.backend == "theano" else 1e-12
    return _run("l2_normalize", call, x, axis=axis, epsilon=epsilon)


def backend_arange(call: LayerCall, start: Any, stop: Any, step: Any, dtype: str) -> Any:
    return _run("cast", call, _run("range", call, start, limit=stop, delta=step), dtype)


def backend_bias_add(call: LayerCall, x: Tensor, bias: Any, data_format: str | None) -> Any:
    if tensor(bias).rank != 1:
        raise Untranslatable("bias_add is implemented for a vector")
    return _run("bias_add", call, x, bias, data_format="NCHW" if _is_first(call, data_format) else "NHWC")


def spatial_padding(call: LayerCall, x: Tensor, padding: Any, data_format: str | None) -> Any:
    none = [(0, 0)]
    return _run(
        "pad", call, x, [*none * 2, *padding] if _is_first(call, data_format) else [*none, *padding, *none]
    )


def resize_by_factors(
    call: LayerCall, x: Tensor, height: int, width: int, data_format: str, interpolation: str
) -> Any:
    rows = 2 if _is_first(call, data_format) else 1
    if not all(type(factor) is int for factor in (height, width)):
        raise Untranslatable("resize_images is implemented for whole factors")
    if interpolation == "nearest":
        return _run("repeat", call, _run("repeat", call, x, height, axis=rows), width, axis=rows + 1)
    # Multi-backend Keras, and tf.keras before TensorFlow 1.15, have no half-pixel centres.
    is_old = call.writer.standalone or not call.writer.may_run_on_tensorflow_2
    if call.writer.backend not in ("tensorflow", None) or (
        not is_old and not call.writer.surely_runs_on_tensorflow_2
    ):
        raise Untranslatable("where resize_images samples the image is in doubt for the Keras that saved it")
    x = ops.move_axis(x, 1, -1) if rows == 2 else x
    size = [x.shape[1] * height, x.shape[2] * width]
    y = _run(f"tf.{'compat.v1.' * is_old}image.resize", call, x, size, method=interpolation)
    return ops.move_axis(y, -1, 1) if rows == 2 else y


def backend_pool(call: LayerCall, x: Tensor, size: Any, pool_mode: str, **settings: Any) -> Any:
    if pool_mode not in ("max", "avg") or call.writer.backend not in ("tensorflow", None):
        raise Untranslatable("pooling is implemented for 'max' and 'avg', as TensorFlow does them")
    settings["data_format"] = settings["data_format"] or image_data_format(call)
    return _run(f"{pool_mode}_pool", call, x, size, **settings)


def preprocess(call: LayerCall, x: Tensor, data_format: str | None, mode: str) -> Tensor:
    """The `preprocess_input` of keras.applications."""
    if mode not in ("caffe", "tf", "torch") or not x.is_float:
        raise Untranslatable("preprocess_input is implemented for floats, in the modes caffe, tf and torch")
    if mode == "tf":
        return x / 127.5 - 1
    first = 0 if x.rank == 3 else 1
    if data_format is None and (x.shape[first] == 3) != (x.shape[-1] == 3) and x.rank > 3:
        axis = first if x.shape[first] == 3 else -1  # with the other setting, Keras would have failed
    else:
        axis = first if _is_first(call, data_format) else -1
    if x.shape[axis] != 3 or axis == 0:
        raise Untranslatable("preprocess_input is implemented for a batch of images with three channels")

    def by_channel(values: tuple[float, ...]) -> Tensor:
        return ops.constant(np.reshape(values, (3, *[1] * (x.rank - 2 if axis == 1 else 0))), x.dtype)

    if mode == "caffe":
        return ops.flip(x, axis) - by_channel(_CAFFE_MEAN)
    return (x / 255 - by_channel(_TORCH_MEAN)) / by_channel(_TORCH_STD)


def _is_first(call: LayerCall, data_format: str | None) -> bool:
    if data_format not in ("channels_first", "channels_last", "th", "tf", None):
        raise Untranslatable(f"the data format {data_format!r} is not implemented")
    return (data_format or image_data_format(call)) in ("channels_first", "th")


_WRITTEN_OUT: tuple[Callable[..., Any], ...] = (
    *(image_data_format, floatx, dtype_of, constant, batch_dot, where_by_rows, in_train_phase, preprocess),
    *(backend_mean, backend_l2_normalize, backend_arange, backend_bias_add, backend_pool),
    *(spatial_padding, resize_by_factors, switch),
)
COMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _WRITTEN_OUT},
    **{f"preprocess_{mode}": partial(preprocess, mode=mode) for mode in ("caffe", "tf", "torch")},
    "preprocess_nothing": lambda call, x, data_format: x,
    "epsilon": lambda call: KERAS_EPSILON,
    "rank_of": lambda call, x: x.rank,
    "known_shape": lambda call, x: known_shape(x),
    "shape_as_tuple": lambda call, x: tuple(
        n if isinstance(n, int) else ops.cast(n, "int32") for n in x.shape
    ),
    "to_float": lambda call, x: _run("cast", call, x, "float32"),
    "to_int32": lambda call, x: _run("cast", call, x, "int32"),
    "to_floatx": lambda call, x: constant(call, x, floatx(call)),
    "backend_constant": lambda call, x, dtype, shape: constant(call, x, dtype or floatx(call), shape),
    "backend_sqrt": lambda call, x: ops.sqrt(ops.maximum(tensor(x), 0)),
    "relu_by_alpha": lambda call, x, alpha, **rest: _run("relu", call, x, negative_slope=alpha, **rest),
    "repeat_vector": lambda call, x, count: _run("repeat", call, ops.expand_dims(x, 1), count, axis=1),
    "temporal_padding": lambda call, x, padding: _run("pad", call, x, [(0, 0), padding, (0, 0)]),
}
