"""Traces a user's live code with TensorFlow. Only models with such code import this package.

record.py      calls the code once on symbolic tensors
captures.py    what the trace takes from outside: weights, tables and constants
hazards.py     refuses code whose trace would not do what the code does
generators.py  finds the random number generators that the code may draw from
known_sizes.py compares a trace with one for known sizes
sublayers.py   watches the layers inside a traced one
"""

from fastinfer.lowering.tracing.record import trace_function, trace_layer

__all__ = ["trace_function", "trace_layer"]
