"""A GPU's rewrites of fused formulas."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Shape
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


def with_exact_remainders(formula: Formula) -> Formula:
    """NVVM computes `a % b` of floats as `a - b * trunc(a / b)`, which is far off for a large quotient."""
    terms, lines = list[Term](), list[int]()

    def add(function: str, dtype: str, *arguments: int, value: float = 0) -> int:
        terms.append(Term(function, dtype, arguments, value))
        return len(terms) - 1

    for term in formula.terms:
        arguments = [lines[i] for i in term.arguments]
        if term.function == "remainder" and "float" in term.dtype:
            rest, zero = add("fmod", term.dtype, *arguments), add("constant", term.dtype)
            signs = (add("less", "bool", x, zero) for x in (rest, arguments[1]))
            is_off = add("and", "bool", add("xor", "bool", *signs), add("not_equal", "bool", rest, zero))
            lines.append(add("where", term.dtype, is_off, add("add", term.dtype, rest, arguments[1]), rest))
        else:
            lines.append(add(term.function, term.dtype, *arguments, value=term.value))
    return Formula(tuple(terms))


def cut_wide_formulas(graph: Graph, most_operands: int) -> Graph:
    """Makes several kernels of a formula with many operands, such as a sum over a table's columns.

    Numba's time for one grows faster than its operands, while the pieces mostly share their code.
    """

    def rule(x: Tensor, original: Tensor) -> Tensor | None:
        if not isinstance(x.op, p.Fused) or len(x.inputs) - x.op.arity <= most_operands:
            return None
        terms, operands = x.op.formula.terms, list(x.inputs[x.op.arity :])
        if x.op.core:
            dtype = next(term.dtype for term in terms if term.function == "operand" and term.value == 0)
            core = replace(x.op, formula=Formula.identity(dtype))
            operands.insert(0, Tensor(core, x.inputs[: x.op.arity], x.shape, dtype))
        stored = {i: operands[int(term.value)] for i, term in enumerate(terms) if term.function == "operand"}
        for i in range(len(terms)):
            if i not in stored and len((piece := _piece(terms, i, stored, x.shape)).inputs) >= most_operands:
                stored[i] = piece
        return piece

    return graph.rebuild(rule)


def _piece(terms: tuple[Term, ...], last: int, stored: dict[int, Tensor], shape: Shape) -> Tensor:
    """A kernel for the term `last`, which reads the terms that are stored and computes the others."""
    needed, waiting = set[int](), [last]
    while waiting:
        if (i := waiting.pop()) not in needed:
            needed.add(i)
            waiting += () if i in stored else terms[i].arguments
    read = sorted(needed & stored.keys())
    lines = {i: line for line, i in enumerate([*read, *sorted(needed - stored.keys())])}
    own = (
        Term("operand", terms[i].dtype, value=line)
        if i in stored
        else replace(terms[i], arguments=tuple(lines[argument] for argument in terms[i].arguments))
        for i, line in lines.items()
    )
    op = p.Fused(None, 0, Formula(tuple(own)))
    return Tensor(op, tuple(stored[i] for i in read), shape, terms[last].dtype)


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
