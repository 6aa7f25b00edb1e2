"""Small graphs that use every primitive and every kind of GPU kernel. Each gives its outputs and its cases.

`scale` is 1 for the simulator's small tiles, and larger for a GPU's.
"""

import numpy as np
from native import Sketch, assert_equal_within

from fastinfer.compiler import Build
from fastinfer.graph import dims, ops, oracle
from fastinfer.graph import primitives as p
from fastinfer.graph.formula import COMPARISONS, FUNCTIONS
from fastinfer.graph.tensor import Tensor
from fastinfer.runtime.options import Options


def engine_for(outputs_of, **options):
    s = Sketch()
    outputs = outputs_of(s)
    return Build.of(s.graph(*outputs), s.weights, Options("cuda", **options)).engine(s.weights)


def check(sketch, scale, backend="auto"):
    """Gives the kinds of kernel that ran."""
    s = Sketch()
    outputs, cases = sketch(s, scale)
    build = Build.of(s.graph(*outputs), s.weights, Options("cuda", backend))
    engine = build.engine(s.weights)
    kinds = set()
    for case in cases:
        inputs = [x.astype("float32").astype(x.dtype) for x in s.random_inputs(**case)]  # as Keras rounds
        wanted = oracle.run(s.graph(*outputs), s.weights, inputs)
        for got, want in zip(engine.run(inputs), wanted, strict=True):
            assert_equal_within(got, want, 1e-13 if want.dtype == "float64" else 1e-5, str(case))
        kinds |= {stage.name.partition("_")[0] for stage, _ in build.plan.launches(engine._sizes_for(inputs))}
    return kinds


def dense(s, scale):
    x, depth = s.input(5 * scale), 5 * scale
    y = ops.maximum(ops.matmul(x, s.weight(depth, 17 * scale)) + s.weight(17 * scale), 0)
    residual = ops.tanh(ops.matmul(y, s.weight(17 * scale, depth)) + x) * x
    return [residual, ops.matmul(x, s.weight(depth, 1))], [{"n": n} for n in (1, 4 * scale, 9 * scale)]


def deep_products(s, scale):
    """Few results and a great depth, so that the depth is split."""
    x, image, a = s.input(23 * scale), s.input(3, 3, 2 * scale), s.input(2, "t")
    outputs = [
        ops.tanh(ops.matmul(x, s.weight(23 * scale, 3)) + s.weight(3)) * ops.index(x, [..., slice(3)]),
        ops.conv(image, s.weight(3, 2, 2 * scale, 2), (1, 1), (1, 1), "valid"),
        ops.einsum("bit,bjt->bij", a, a),
    ]
    return outputs, [{"n": 1, "t": 13 * scale}, {"n": 2, "t": 5 * scale}]


def columns(s, scale):
    """They differ only in their constants."""
    scaled = [ops.tanh(s.input("t") * (i + 2) - 0.5) + i / 3 for i in range(1, 5)]
    return [ops.concat(scaled, 1)], [{"n": 2, "t": 3}]


def wide_sum(s, scale):
    """More operands than one kernel takes, after a product that is read twice."""
    first = ops.matmul(s.input("t", 2), s.weight(2, 2))
    total = sum((s.input("t", 2) * (i + 1) for i in range(35)), first)
    return [ops.where(total > first, total, s.weight(2))], [{"n": 2, "t": 2}]


def small_network(s, scale):
    x = s.input(3)
    hidden = ops.tanh(ops.matmul(x, s.weight(3, 5)) + s.weight(5))
    return [ops.softmax(ops.matmul(hidden, s.weight(5, 2))), hidden > 0], [{"n": 1}, {"n": 7 * scale}]


def attention(s, scale):
    a, b = s.input("t", 2, 3), s.input("t", 2, 3)
    scores = ops.softmax(ops.einsum("bqhd,bkhd->bhqk", a, b))
    mixed = ops.reshape(ops.einsum("bhqk,bkhd->bqhd", scores, b), (dims.BATCH, -1, 6))
    return [mixed], [{"n": 1, "t": 1}, {"n": 2, "t": 5 * scale}]


def convolutions(s, scale):
    x, line = s.input("h", 5, 3), s.input(7, 4)
    outputs = [
        ops.maximum(
            ops.conv(x, s.weight(3, 2, 3, 5 * scale), (2, 1), (1, 1), "same") + s.weight(5 * scale), 0
        ),
        ops.conv(x, s.weight(2, 2, 1, 6), (1, 1), (1, 2), "valid", 3),
        ops.conv(line, s.weight(2, 4, 3), [1], [2], "causal"),
        ops.pool("max", x, (2, 2), (2, 2), "valid"),
    ]
    return outputs, [{"n": 2, "h": 3 * scale}]


def long_rows(s, scale):
    x = s.input("t")
    outputs = [
        ops.softmax(x * 30),
        ops.standardize(x + 5, [-1], 1e-3) * x,
        ops.standardize(x, [1], 1e-6, False),
    ]
    return outputs, [{"n": 1, "t": 2}, {"n": 2, "t": 21 * scale}]


def reductions_and_indices(s, scale):
    x, ids = s.input("t", 4), s.input("t", dtype="int32")
    outputs = [
        ops.reduce("sum", x, [0, 1, 2]),
        ops.reduce("argmax", x, [1]),
        ops.reduce("prod", ids, [1]),
        ops.standardize(x, [-1], 1e-3),
        ops.gather(s.weight(5, 3), ids),
        ops.argsort_descending(x),
        ops.cumsum(x, 1),
        ops.search(s.weight(3, value=[-1, 0, 0.5]), x),
        ops.concat([ops.index(x, [slice(None), slice(None, None, -1)]), x], 1),
        ops.cast(ops.arange(x.shape[1]), "int32") + ids,
    ]
    return outputs, [{"n": 3, "t": 5}]


def recurrence(s, scale):
    x, kernel = s.input("t", 6), s.weight(6, 6)

    def step(now, carries):
        h, total = carries
        return [h := ops.tanh(now[0] + ops.matmul(h, kernel)), total + h]

    start = ops.index(x, [slice(None), 0])
    hidden, totals = ops.scan(step, [x], [start, start * 2])
    return [hidden, ops.final(totals)], [{"n": 1, "t": 1}, {"n": 3, "t": 4}]


def checks_and_padding(s, scale):
    x, kernel = s.input("t", 3), s.weight(3, 3)
    x = ops.check(ops.require(x, x.shape[1], ">=", 2, "too short"), x > 100, "too large")
    inverse = Tensor(p.Precompute(np.linalg.inv), (kernel,), kernel.shape, kernel.dtype)
    return [ops.matmul(ops.pad(x, [(0, 0), (1, 2), (0, 0)]), inverse)], [{"n": 2, "t": 3}]


TRIGONOMETRY = ["sin", "cos", "tan"]


def trigonometry(s, scale):
    return scalar_functions(s, scale, TRIGONOMETRY)


def scalar_functions(s, scale, names=None):
    names = names or [name for name in FUNCTIONS if name not in ("where", *TRIGONOMETRY)]
    x, k = s.input("t"), s.input("t", dtype="int32")
    unit, whole = ops.tanh(x) * 0.4 + 0.5, ops.maximum(k, 0) + 1
    of_integers = {"floor_divide", "and", "or", "xor", "shift_right"}

    def applied(name):
        arity = getattr(FUNCTIONS[name], "nin", 1)
        operands = (
            (k, whole) if name in of_integers else (x * 3,) if name in ("floor", "ceil", "rint") else ()
        )
        operands = operands or (unit, x)[:arity]
        dtype = "bool" if name in COMPARISONS else operands[0].dtype
        return ops.cast(Tensor(p.Elementwise(name), operands, x.shape, dtype), "float32")

    total = sum(applied(name) * (1 + i / 7) for i, name in enumerate(names))
    return [ops.where(x > 0, total, -total)], [{"n": 2, "t": 9}]


def doubles(s, scale):
    x = s.input("t", 5, dtype="float64")
    return [ops.tanh(ops.matmul(x, s.weight(5, 17 * scale, dtype="float64")))], [{"n": 2, "t": 3}]


SKETCHES = [
    dense,
    deep_products,
    columns,
    wide_sum,
    small_network,
    attention,
    convolutions,
    long_rows,
    reductions_and_indices,
    recurrence,
    checks_and_padding,
    scalar_functions,
    trigonometry,
    doubles,
]
