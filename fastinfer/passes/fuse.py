"""Grouping operations into kernels, so that intermediate values stay in registers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Shape
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph, layers_of
from fastinfer.graph.tensor import Tensor
from fastinfer.passes.guards import Guards
from fastinfer.passes.simplify import scalar_value


def fuse(graph: Graph, guards: Guards) -> Graph:
    """Groups tensors into kernels: at most one core, such as a matmul, and the elementwise work after it.

    Going backwards, a tensor joins a group if only that group's elementwise members read it, and it has
    the group's shape. So nothing is ever computed twice, and each group has one result.
    """
    users = graph.users()
    root_of: dict[Tensor | None, Tensor] = {}  # for elementwise tensors: the last of their group
    members: dict[Tensor, list[Tensor]] = defaultdict(list)
    has_core: set[Tensor] = set()
    for x in filter(_computes, reversed(graph.tensors())):
        root, *other_roots = {root_of.get(user) for user in users[x]}
        is_core = isinstance(x.op, p.Core)
        fits = root is not None and (root.shape, root.loop) == (x.shape, x.loop)
        fits = fits and (not isinstance(x.op, p.Core) or x.op.takes_epilogue)
        if root is None or other_roots or not fits or (is_core and root in has_core):
            root = x
        members[root].append(x)
        if is_core:
            has_core.add(root)
        else:
            root_of[x] = root

    rebuilt: dict[Tensor, Tensor] = {}

    def rule(x: Tensor, original: Tensor) -> Tensor:
        rebuilt[original] = _kernel(members[original][::-1], rebuilt) if original in members else x
        return rebuilt[original]

    return graph.rebuild(rule)


def one_kernel_each(graph: Graph) -> Graph:
    """Makes a kernel of every operation that is in none yet."""
    return graph.rebuild(lambda x, _: _kernel([x], {}) if _computes(x) else None)


def kernel_of(core: p.Core | None, operands: Sequence[Tensor], shape: Shape) -> Tensor:
    """A kernel with no epilogue, in the dtype of its first operand."""
    op = p.Fused(core, len(operands) if core else 0, Formula.identity(operands[0].dtype))
    return Tensor(op, tuple(operands), shape, operands[0].dtype)


def copy(x: Tensor) -> Tensor:
    """A kernel that lays `x` out afresh."""
    return kernel_of(None, [x], x.shape)


def _computes(x: Tensor) -> bool:
    return isinstance(x.op, p.Elementwise | p.Core) and not x.is_static


def _kernel(members: Sequence[Tensor], rebuilt: Mapping[Tensor, Tensor]) -> Tensor:
    core = next((x for x in members if isinstance(x.op, p.Core)), None)
    operands: list[Tensor] = []  # of the formula
    terms: list[Term] = []
    line: dict[Tensor, int] = {}

    def add(x: Tensor, term: Term) -> None:
        line[x] = len(terms)
        terms.append(term)

    def read(x: Tensor) -> int:
        if x not in line:
            if (value := scalar_value(x)) is not None:
                add(x, Term("constant", x.dtype, value=value))
            else:
                add(x, Term("operand", x.dtype, value=len(operands)))
                operands.append(x)
        return line[x]

    if core is not None:
        read(core)
    for x in members:
        if isinstance(x.op, p.Elementwise):
            add(x, Term(x.op.function, x.dtype, tuple(map(read, x.inputs))))
    if core is not None and isinstance(core.op, p.Core):
        op, inputs = p.Fused(core.op, len(core.inputs), Formula(tuple(terms))), [*core.inputs, *operands[1:]]
    else:
        op, inputs = p.Fused(None, 0, Formula(tuple(terms))), operands
    last = members[-1]
    return Tensor(op, tuple(rebuilt.get(x, x) for x in inputs), last.shape, last.dtype, layers_of(*members))
