"""Steps from a graph to a faster one with the same meaning, on any device. `compiler.py` has their order."""

from fastinfer.passes.guards import Guards

__all__ = ["Guards"]
