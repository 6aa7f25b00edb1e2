"""Keras 3 layers in the textbook spelling, which is the one that the peers' optimisers know and fuse."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fastinfer.compare.case import Case, Declined
from fastinfer.compare.keras_models import load_keras

RESPELLED_CLASSES = frozenset({"LayerNormalization", "MultiHeadAttention"})


def load_respelled(case: Case) -> Any:
    """Loads the model with its layers respelled. An unusual setting shows when the results are checked."""
    if case.generation < 3:
        raise Declined("only Keras 3 layers are respelled")
    model = load_keras(case)
    calls: dict[str, Callable[..., Any]] = {
        "LayerNormalization": _layer_normalization,
        "MultiHeadAttention": _attention,
    }
    for layer in model._flatten_layers():
        if call := calls.get(type(layer).__name__):
            layer.call = partial(call, layer)
        elif (
            type(layer).__name__ == "Conv2D" and layer.groups == layer.filters and layer.kernel.shape[2] == 1
        ):
            layer.convolution_op = partial(_depthwise, layer)
    return model


def erf_gelu(x: Any) -> Any:
    """GELU in terms of erf. TensorFlow uses erfc, which ONNX lacks."""
    import tensorflow as tf

    return x * (tf.math.erf(x / math.sqrt(2)) + 1.0) * 0.5


def _depthwise(layer: Any, x: Any, kernel: Any) -> Any:
    """A Conv2D with a group for each channel, as ConvNeXt has. Keras hides it in a function for XLA."""
    import tensorflow as tf

    filters, strides = tf.transpose(kernel, [0, 1, 3, 2]), [1, *layer.strides, 1]
    return tf.nn.depthwise_conv2d(x, filters, strides, layer.padding.upper(), dilations=layer.dilation_rate)


def _layer_normalization(layer: Any, x: Any) -> Any:
    import tensorflow as tf

    centred = x - tf.reduce_mean(x, -1, keepdims=True)
    variance = tf.reduce_mean(tf.pow(centred, 2.0), -1, keepdims=True)
    return centred / tf.sqrt(variance + layer.epsilon) * layer.gamma + layer.beta


def _attention(layer: Any, query: Any, value: Any, key: Any = None, **unused: Any) -> Any:
    import tensorflow as tf

    def heads(dense: Any, x: Any, order: list[int], scale: float = 1) -> Any:
        y = x @ tf.reshape(dense.kernel * scale, (x.shape[-1], -1)) + tf.reshape(dense.bias * scale, [-1])
        return tf.transpose(tf.reshape(y, (*x.shape[:2], layer.num_heads, -1)), order)

    queries = heads(layer.query_dense, query, [0, 2, 1, 3], scale=layer.key_dim**-0.5)
    keys = heads(layer.key_dense, value if key is None else key, [0, 2, 3, 1])
    mixed = tf.nn.softmax(queries @ keys) @ heads(layer.value_dense, value, [0, 2, 1, 3])
    joined = tf.reshape(tf.transpose(mixed, [0, 2, 1, 3]), (*query.shape[:2], -1))
    return joined @ tf.reshape(layer.output_dense.kernel, (joined.shape[-1], -1)) + layer.output_dense.bias
