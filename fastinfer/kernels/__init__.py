"""One plain kernel for each primitive, in the Python that both `numba.njit` and `numba.cuda` compile.

A kernel is a function `body(index, arrays)`, to be called once for each index of its domain, in any
order and from any thread. It never allocates or raises. Sizes and strides come with the arrays, so one
compiled body serves every shape of its ranks and dtypes.
"""

from fastinfer.kernels.assemble import Arrays, assemble, domain_rank, identity, layouts, toolkit

__all__ = ["Arrays", "assemble", "domain_rank", "identity", "layouts", "toolkit"]
