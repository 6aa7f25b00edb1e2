"""Random tangles of views, reshapes, paddings and concatenations, which is where a schedule can go wrong."""

import os
import random

import pytest
from native import Sketch

from fastinfer.cpu.target import runnable_targets
from fastinfer.graph import dims, ops


def grow(s, rng, pool):
    x = rng.choice(pool[-4:])
    axis = rng.randrange(1, x.rank)
    alike = [y for y in pool if y.shape == x.shape]
    channels = x.shape[-1]
    moves = [
        lambda: ops.transpose(x, [0, *rng.sample(range(1, x.rank), x.rank - 1)]),
        lambda: ops.slice_axis(x, axis, None, None, rng.choice([-1, 2, -2])),
        lambda: ops.slice_axis(x, axis, -rng.randint(1, 3), None),
        lambda: ops.concat(rng.choices(alike, k=2), axis),
        lambda: ops.pad(
            x, [(0, 0), *((rng.randint(0, 2), rng.randint(0, 1)) for _ in x.shape[1:])], rng.randint(0, 1)
        ),
        lambda: ops.reshape(x, (*x.shape[:axis], dims.size(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])),
        lambda: ops.stack(rng.choices(alike, k=rng.randint(1, 2)), axis + rng.randint(0, 1)),
        lambda: ops.broadcast_to(ops.reduce("max", x, [axis], keepdims=True), x.shape),
        lambda: ops.maximum(x * 0.5 + rng.choice(alike), 0),
        lambda: ops.softmax(x, [axis]),
    ]
    if isinstance(channels, int):
        moves.append(lambda: x * s.weight(channels) + s.weight(channels))
        moves.append(lambda: ops.matmul(x, s.weight(channels, rng.choice([1, 3, 16, 50]))))
    if x.rank > 2:
        moves.append(lambda: ops.matmul(x, ops.move_axis(rng.choice(alike), -1, -2)))
        moves.append(lambda: ops.scan(lambda now, last: [now[0] - last[0] * 0.5], [x], [ops.mean(x, [1])])[0])
    return rng.choice(moves)()


@pytest.mark.parametrize("seed", range(int(os.environ.get("FASTINFER_TEST_LAYOUTS", 40))))
def test_random_layouts(seed):
    rng, s = random.Random(seed), Sketch()
    pool = [s.input(rng.choice([1, 4, "t"]), rng.choice([1, 3, 17]))]
    while len(pool) < 12:
        y = grow(s, rng, pool)
        if y.rank <= 5 and dims.evaluate(dims.size(y.shape), {"n": 1, "t": 5}) < 5000:
            pool.append(y)
    backend = rng.choice(list(runnable_targets()))
    s.check(backend, [pool[-1], *rng.sample(pool, 2)], {"n": 1, "t": 1}, {"n": 3, "t": 5}, tolerance=2e-5)
