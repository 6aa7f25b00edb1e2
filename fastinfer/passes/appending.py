"""The one primitive that writes into an input. Only a stream has it."""

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Shape


class Append(p.Primitive):
    """The start of a cache and then the second operand, along `axis`. It is written into the cache itself."""

    axis: int

    may_be_static = False

    def keeps_axis(self, axis: int, shape: Shape, operands: p.Along) -> bool:
        return axis != self.axis
