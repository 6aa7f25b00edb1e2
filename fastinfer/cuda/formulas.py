"""Rewrites of fused formulas, which let more launches share a kernel."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fastinfer.graph import primitives as p
from fastinfer.graph.formula import Formula, Term
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor, constant

_MOST_VARIANTS = 2  # of one formula, that are compiled with their own constants


def with_bias(formula: Formula, dtype: str) -> Formula:
    """`formula` of its first operand plus a new, second one."""
    others = sorted((x for x in formula.terms if x.function == "operand"), key=lambda x: x.value)[1:]
    terms = [Term("operand", dtype, value=0), Term("operand", dtype, value=1)]
    terms += [*(replace(x, value=x.value + 1) for x in others), Term("add", dtype, (0, 1))]

    def line(term: Term, arguments: list[int]) -> int:
        terms.append(replace(term, arguments=tuple(arguments)))
        return len(terms) - 1

    formula.evaluate([len(terms) - 1, *range(2, len(terms) - 1)], line)
    return Formula(tuple(terms))


def constants_as_operands(graph: Graph) -> Graph:
    """Where many formulas differ only in their constants, as those of a table's columns do, reads them."""
    variants: dict[p.Fused, set[tuple[str, ...]]] = defaultdict(set)
    for x in graph.tensors():
        if isinstance(x.op, p.Fused):
            variants[_outline(x.op)].add(tuple(repr(term.value) for term in x.op.formula.terms))

    def rule(x: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(x.op, p.Fused) or len(values := variants[_outline(x.op)]) <= _MOST_VARIANTS:
            return None
        terms, inputs = list(x.op.formula.terms), list(x.inputs)
        for i, column in enumerate(zip(*values, strict=True)):
            if len(set(column)) > 1:
                inputs.append(constant(terms[i].value, terms[i].dtype))
                terms[i] = Term("operand", terms[i].dtype, value=sum(y.function == "operand" for y in terms))
        op = replace(x.op, formula=Formula(tuple(terms)))
        return Tensor(op, tuple(inputs), x.shape, x.dtype, x.layers)

    return graph.rebuild(rule)


def _outline(op: p.Fused) -> p.Fused:
    terms = (replace(term, value=0) if term.function == "constant" else term for term in op.formula.terms)
    return replace(op, formula=Formula(tuple(terms)))
