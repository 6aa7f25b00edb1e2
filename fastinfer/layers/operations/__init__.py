"""Bare functions that were called on a model's tensors, such as `x + y` or `tf.reshape`."""

# Importing them fills the tables.
from fastinfer.layers.operations import (  # noqa: F401
    arithmetic,
    blocks,
    colours,
    complex_numbers,
    images,
    indexing,
    layout,
    neural,
    nodes,
    normalizations,
    products,
    reductions,
    signals,
    windows,
)
