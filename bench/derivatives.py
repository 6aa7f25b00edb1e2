"""Jacobians and gradients beside those of TensorFlow and JAX, on one core.

python -m bench.derivatives [MODEL...]
"""

import argparse
import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import fastinfer
from bench import machine, networks
from bench.catalog import CATALOG
from bench.tables import Table
from fastinfer.compare.process import pinned
from fastinfer.compare.text import figure, microseconds
from fastinfer.compare.timing import Samples, Stopwatch
from fastinfer.util.nest import flatten

_ROUNDS, _TURN_SECONDS = 9, 0.03
# Of the norm. Rounding puts some units on the other side of their ReLU, so that for the untrained ResNet50,
# TensorFlow's own gradient is 2.6 % away from that in float64.
_TOLERANCE = 0.05

Contender = tuple[Callable[[Any], Any], Any]  # a function from and to NumPy arrays, and its argument


def race(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """The median seconds of a call. The contenders take turns, so that all meet the same machine."""
    watches = {name: Stopwatch(function, [argument]) for name, (function, argument) in contenders.items()}
    samples = {name: Samples() for name in watches}
    for _ in range(_ROUNDS):
        for name, watch in watches.items():
            samples[name].extend(watch.turn(_TURN_SECONDS))
    return {name: each.median for name, each in samples.items()}


def require_agreement(contenders: Mapping[str, Contender]) -> None:
    first, *others = (function(argument)[-1] for function, argument in contenders.values())
    for name, other in zip(list(contenders)[1:], others, strict=True):
        if not np.linalg.norm(first - other) <= _TOLERANCE * np.linalg.norm(other):
            raise SystemExit(f"{name} gives another derivative")


def in_tensorflow(function: Callable[..., Any], arrays: list[Any], jit_compile: bool) -> Contender:
    """By its concrete function, which is the quickest way to call it."""
    concrete = tf.function(function, jit_compile=jit_compile).get_concrete_function(*arrays)
    return lambda given: [y.numpy() for y in concrete(*map(tf.constant, given))], arrays


def in_jax(model: Any, x: Any) -> dict[str, Contender]:
    """The policy network, written out, with its Jacobian in each mode."""
    jax = importlib.import_module("jax")
    jax.config.update("jax_cpu_enable_async_dispatch", False)  # on one core, a second thread only costs time
    *hidden, (kernel, bias) = (layer.get_weights() for layer in model.layers)

    def policy(row: Any) -> Any:
        for weights, offset in hidden:
            row = jax.numpy.tanh(row @ weights + offset)
        return (jax.nn.softmax(row @ kernel + bias),) * 2

    def contender(mode: Any) -> Contender:
        function = jax.jit(jax.vmap(mode(policy, has_aux=True)))
        return lambda given: [np.asarray(y) for y in function(given)[::-1]], x

    return {f"JAX `jit`, `{mode.__name__}`": contender(mode) for mode in (jax.jacrev, jax.jacfwd)}


def jacobians() -> Table:
    model, x = networks.build("policy"), np.random.default_rng(0).standard_normal((1, 32), "float32")

    def taped(x: Any) -> list[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            y = model(x, training=False)
        return [y, tape.batch_jacobian(y, x)]

    contenders = {
        "fastinfer": (fastinfer.from_keras(model, threads=1).jacobian().predict, x),
        **(in_jax(model, x) if importlib.util.find_spec("jax") else {}),
        "TensorFlow, XLA": in_tensorflow(taped, [x], jit_compile=True),
        "`tf.function`": in_tensorflow(taped, [x], jit_compile=False),
    }
    require_agreement(contenders)
    times = race(contenders)
    rows = [[name, microseconds(time), figure(time / times["fastinfer"])] for name, time in times.items()]
    return Table(["Jacobian of policy, one row", "µs", "Ratio"], "<>>", rows)


def gradient(name: str, batch: int) -> list[str] | None:
    """None for a model that takes no floats."""
    model, rng = networks.build(name), np.random.default_rng(0)
    if len(model.inputs) > 1 or not keras.backend.is_float_dtype(model.inputs[0].dtype):
        return None
    x, *seeds = (
        rng.standard_normal((batch, *z.shape[1:]), "float32") for z in (*model.inputs, *model.outputs)
    )

    def taped(x: Any, *seeds: Any) -> list[Any]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(x)
            outputs = flatten(model(x, training=False))
        return [*outputs, tape.gradient(outputs, x, list(seeds))]

    ours = fastinfer.from_keras(model, threads=1)
    contenders = {
        "fastinfer": (ours.gradient().predict, [x, *seeds]),
        "`tf.function`": in_tensorflow(taped, [x, *seeds], jit_compile=False),
    }
    require_agreement(contenders)
    forward, backward, rival = race({"predict": (ours.predict, x), **contenders}).values()
    times = [microseconds(forward), microseconds(backward), figure(backward / forward)]
    return [name, str(batch), *times, microseconds(rival), figure(rival / backward)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.derivatives", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(networks.NETWORKS)}")
    parser.add_argument("--batch", type=int, default=1, metavar="N")
    options = parser.parse_args()
    if unknown := set(options.models) - networks.NETWORKS.keys():
        parser.error(f"there is no model {min(unknown)}")
    usual = [x.name for x in CATALOG.values() if x.group in ("main", "odd") and not x.network]
    tf.config.threading.set_inter_op_parallelism_threads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    print(f"{machine.hardware()['CPU']}\n")
    with pinned(1):
        if not options.models:
            print(f"{jacobians().markdown()}\n", flush=True)
        rows = [row for name in options.models or usual if (row := gradient(name, options.batch))]
    header = [
        "Model",
        "Batch",
        "`predict`, µs",
        "Gradient, µs",
        "In forward passes",
        "`tf.function`, µs",
        "Ratio",
    ]
    print(Table(header, "<>>>>>>", rows).markdown())


if __name__ == "__main__":
    main()
