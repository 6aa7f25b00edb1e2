"""Each Keras layer as a few primitives. Keras's names and quirks end here."""

from fastinfer.layers import (  # noqa: F401  (importing them fills the registry)
    activation_layers,
    applications,
    attention,
    augmentation,
    borders,
    conv_lstm,
    convolution,
    dense,
    dropout,
    einsum_dense,
    embedding,
    locally_connected,
    merging,
    multi_head_attention,
    normalization,
    pooling,
    recurrent,
    reshaping,
    resizing,
    spectrograms,
    transposed_convolution,
    wrappers,
)
from fastinfer.layers.lower import Lowered, Port, lower, refuse_unsupported

__all__ = ["Lowered", "Port", "lower", "refuse_unsupported"]
