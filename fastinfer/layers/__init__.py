"""Each Keras layer as a few primitives. Keras's names and quirks end here."""

from fastinfer.layers import activation_layers, dense, dropout, merging, normalization, reshaping  # noqa: F401  (importing them fills the registry)
from fastinfer.layers.lower import Lowered, Port, lower, refuse_unsupported

__all__ = ["Lowered", "Port", "lower", "refuse_unsupported"]
