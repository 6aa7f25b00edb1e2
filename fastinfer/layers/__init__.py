"""Each Keras layer as a few primitives. Keras's names and quirks end here."""

from fastinfer.layers import (  # noqa: F401  (importing them fills the registry)
    activation_layers,
    applications,
    attention,
    augmentation,
    borders,
    categories,
    code,
    containers,
    conv_lstm,
    convolution,
    dense,
    dropout,
    einsum_dense,
    embedding,
    feature_columns,
    hashing,
    locally_connected,
    lookups,
    merging,
    multi_head_attention,
    normalization,
    operations,
    pooling,
    pruning,
    recurrent,
    reshaping,
    resizing,
    spectrograms,
    text_vectorization,
    transposed_convolution,
    wrappers,
)
from fastinfer.layers.feeds import Port
from fastinfer.layers.lower import Lowered, Request, lower
from fastinfer.layers.support import refuse_unsupported

__all__ = ["Lowered", "Port", "Request", "lower", "refuse_unsupported"]
