"""Lowers TensorFlow graphs, given as plain data, to primitives. Nothing here imports TensorFlow.

`reach` finds what the results need, and `scope` lowers that node by node. Most nodes go to the table of
operations. The other modules hold those that the table cannot express.
"""

# Importing them fills the table of `kernels`.
from fastinfer.layers.tensorflow import (  # noqa: F401
    arrays,
    branches,
    fake_quantization,
    lists,
    loops,
    noise,
    numbers,
    tapes,
    text,
    variables,
)
from fastinfer.layers.tensorflow.functions import assigned, influential, lower_function, objections
from fastinfer.layers.tensorflow.values import Table, Variable

__all__ = ["Table", "Variable", "assigned", "influential", "lower_function", "objections"]
