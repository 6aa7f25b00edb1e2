"""Well-known architectures of many kinds."""

from collections.abc import Callable
from typing import Any

import keras
from keras import applications, layers


def unet() -> Any:
    def twice(x: Any, filters: int) -> Any:
        for _ in range(2):
            x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        return x

    x = inputs = keras.Input((128, 128, 3))
    skips = []
    for filters in (16, 32, 64):
        skips.append(twice(x, filters))
        x = layers.MaxPooling2D()(skips[-1])
    x = twice(x, 128)
    for skip in reversed(skips):
        x = layers.Conv2DTranspose(skip.shape[-1], 2, strides=2)(x)
        x = twice(layers.Concatenate()([x, skip]), skip.shape[-1])
    return keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(x))


def _feed_forward(x: Any) -> Any:
    return layers.Dense(x.shape[-1])(layers.Dense(4 * x.shape[-1], "gelu")(x))


def vit(width: int = 192, heads: int = 3) -> Any:
    inputs = keras.Input((224, 224, 3))
    x = layers.Reshape((-1, width))(layers.Conv2D(width, 16, strides=16)(inputs))
    x = x + keras.random.normal(x.shape[1:], stddev=0.02).numpy()
    for _ in range(12):
        normal = layers.LayerNormalization()(x)
        x = layers.Add()([x, layers.MultiHeadAttention(heads, width // heads)(normal, normal)])
        x = layers.Add()([x, _feed_forward(layers.LayerNormalization()(x))])
    return keras.Model(inputs, layers.Dense(1000)(layers.GlobalAveragePooling1D()(x)))


def bert(tokens: int = 128, width: int = 256, heads: int = 4) -> Any:
    inputs = keras.Input((tokens,), dtype="int32")
    x = layers.Embedding(8000, width)(inputs) + keras.random.normal((tokens, width), stddev=0.02).numpy()
    x = layers.LayerNormalization()(x)
    for _ in range(4):
        attended = layers.MultiHeadAttention(heads, width // heads)(x, x)
        x = layers.LayerNormalization()(layers.Add()([x, attended]))
        x = layers.LayerNormalization()(layers.Add()([x, _feed_forward(x)]))
    return keras.Model(inputs, layers.Dense(2)(x[:, 0]))


def long_attention() -> Any:
    x = keras.Input((2048, 128))
    return keras.Model(x, layers.MultiHeadAttention(4, 32)(x, x))


def tcn() -> Any:
    inputs = keras.Input((256, 8))
    x = layers.Conv1D(64, 1)(inputs)
    for dilation in (1, 2, 4, 8, 16, 32):
        y = x
        for _ in range(2):
            y = layers.Conv1D(64, 3, dilation_rate=dilation, padding="causal", activation="relu")(y)
        x = layers.Add()([x, y])
    return keras.Model(inputs, layers.Dense(1)(x))


def text_cnn() -> Any:
    inputs = keras.Input((200,), dtype="int32")
    words = layers.Embedding(20000, 128)(inputs)
    found = [layers.GlobalMaxPooling1D()(layers.Conv1D(100, n, activation="relu")(words)) for n in (3, 4, 5)]
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(layers.Concatenate()(found)))


def cnn_3d() -> Any:
    x = inputs = keras.Input((32, 32, 32, 1))
    for filters in (16, 32, 64):
        x = layers.MaxPooling3D()(layers.Conv3D(filters, 3, padding="same", activation="relu")(x))
    return keras.Model(inputs, layers.Dense(2, "softmax")(layers.GlobalAveragePooling3D()(x)))


def bilstm() -> Any:
    return keras.Sequential(
        [
            keras.Input((100,), dtype="int32"),
            layers.Embedding(20000, 128),
            layers.Bidirectional(layers.LSTM(64, return_sequences=True)),
            layers.Bidirectional(layers.LSTM(64)),
            layers.Dense(1, "sigmoid"),
        ]
    )


def recommender() -> Any:
    inputs = [keras.Input((1,), dtype="int32") for _ in range(2)]

    def embedded() -> list[Any]:
        return [layers.Flatten()(layers.Embedding(10000, 32)(ids)) for ids in inputs]

    x = layers.Concatenate()(embedded())
    for width in (128, 64, 32):
        x = layers.Dense(width, "relu")(x)
    x = layers.Concatenate()([layers.Multiply()(embedded()), x])
    return keras.Model(inputs, layers.Dense(1, "sigmoid")(x))


NETWORKS: dict[str, Callable[[], Any]] = {
    "unet": unet,
    "xception": lambda: applications.Xception(weights=None),
    "efficientnet": lambda: applications.EfficientNetB0(weights=None),
    "densenet": lambda: applications.DenseNet121(weights=None),
    "convnext": lambda: applications.ConvNeXtTiny(weights=None),
    "vit": vit,
    "bert": bert,
    "long-attention": long_attention,
    "tcn": tcn,
    "text-cnn": text_cnn,
    "cnn-3d": cnn_3d,
    "bilstm": bilstm,
    "recommender": recommender,
}
