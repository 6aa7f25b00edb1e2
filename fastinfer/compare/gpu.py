"""Times a model on a GPU, beside whichever of PyTorch, CuPy and Keras with XLA can use that GPU."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

import fastinfer
from fastinfer.compare.case import Array, Case, Declined
from fastinfer.compare.engines.steps import read_steps
from fastinfer.compare.keras_models import load_keras
from fastinfer.compare.text import columns, microseconds
from fastinfer.compare.timing import Samples, Stopwatch
from fastinfer.util.nest import flatten

ROUNDS = 7
TURN_SECONDS = 0.05

_TOLERANCE = 1e-4  # of an output's largest value. TF32 would exceed it
_ACTIVATIONS = ("linear", "relu", "tanh", "sigmoid", "softmax")


@dataclass(frozen=True)
class Adapter:
    run: Callable[[list[Any]], list[Any]]  # on the GPU's own arrays. It need not wait for them
    upload: Callable[[Array], Any]
    download: Callable[[Any], Array]
    wait: Callable[[], object]
    from_host: Callable[[list[Array]], list[Array]] | None = None  # if it has a better way than the three

    def with_copies(self, inputs: list[Array]) -> list[Array]:
        if self.from_host:
            return self.from_host(inputs)
        return [self.download(y) for y in self.run([self.upload(x) for x in inputs])]

    def without_copies(self, inputs: list[Any]) -> None:
        self.run(inputs)
        self.wait()


@dataclass
class Timing:
    engine: str
    problem: str | None = None
    with_copies: Samples = field(default_factory=Samples)
    without_copies: Samples = field(default_factory=Samples)


def _fastinfer(case: Case, device: int) -> Adapter:
    model = case.load(device=f"cuda:{device}")
    from fastinfer.cuda.arrays import uploaded
    from fastinfer.cuda.device import open_device

    def run(inputs: list[Any]) -> list[Any]:
        return flatten(model.predict(inputs))

    return Adapter(
        run, partial(uploaded, open_device(device)), np.asarray, lambda: None, run
    )  # `predict` waits


def _dense_network(
    case: Case, upload: Callable[[Array], Any], layer: Callable[[Any, Any, Any, str], Any]
) -> Callable[[list[Any]], list[Any]]:
    steps, outputs = read_steps(case, {"Dense"}, _ACTIVATIONS)
    weights = [{name: upload(weight) for name, weight in step.weights.items()} for step in steps]

    def run(inputs: list[Any]) -> list[Any]:
        values = list(inputs)
        for step, own in zip(steps, weights, strict=True):
            values.append(
                layer(values[step.reads[0]], own["kernel"], own.get("bias"), step.config["activation"])
            )
        return [values[i] for i in outputs]

    return run


def _pytorch(case: Case, device: int) -> Adapter:
    import torch

    if not torch.cuda.is_available():
        raise Declined("it is built for the CPU alone")
    torch.set_float32_matmul_precision("highest")
    finish = {"relu": torch.relu_, "tanh": torch.tanh_, "sigmoid": torch.sigmoid_}
    finish |= {"linear": lambda y: y, "softmax": lambda y: y.softmax(-1)}

    def upload(x: Array) -> Any:
        return torch.from_numpy(x).to(f"cuda:{device}")

    def layer(x: Any, kernel: Any, bias: Any, activation: str) -> Any:
        return finish[activation](torch.nn.functional.linear(x, kernel.T, bias))

    run = _dense_network(case, upload, layer)
    return Adapter(run, upload, lambda y: y.cpu().numpy(), lambda: torch.cuda.synchronize(device))


def _cupy(case: Case, device: int) -> Adapter:
    cupy, special = importlib.import_module("cupy"), importlib.import_module("cupyx.scipy.special")
    cupy.cuda.Device(device).use()
    finish = {"relu": lambda y: cupy.maximum(y, 0, out=y), "tanh": cupy.tanh, "sigmoid": special.expit}
    finish |= {"linear": lambda y: y, "softmax": lambda y: special.softmax(y, -1)}

    def layer(x: Any, kernel: Any, bias: Any, activation: str) -> Any:
        return finish[activation](x @ kernel if bias is None else x @ kernel + bias)

    run = _dense_network(case, cupy.asarray, layer)
    return Adapter(run, cupy.asarray, cupy.asnumpy, cupy.cuda.Device(device).synchronize)


def _keras(case: Case, device: int) -> Adapter:
    import tensorflow as tf

    if not (cards := tf.config.list_physical_devices("GPU")):
        raise Declined("its TensorFlow is built for the CPU alone")
    tf.config.set_visible_devices(cards[device], "GPU")
    tf.config.experimental.set_memory_growth(cards[device], True)  # or it leaves the others none
    tf.config.experimental.enable_tensor_float_32_execution(False)
    model = load_keras(case)
    run = tf.function(
        lambda inputs: flatten(model(case.structured(inputs), training=False)), jit_compile=True
    )
    return Adapter(run, tf.identity, np.asarray, tf.test.experimental.sync_devices)


ENGINES = {"fastinfer": _fastinfer, "PyTorch": _pytorch, "CuPy": _cupy, "Keras with XLA": _keras}


def compare(case: Case, device: int) -> list[Timing]:
    """Times the engines in turns, in one process, after checking each against fastinfer on the CPU."""
    inputs = case.pool()[0]
    expected = flatten(case.load().predict(inputs))
    timings, watches = [Timing(name) for name in ENGINES], list[tuple[Samples, Stopwatch]]()
    for timing, make in zip(timings, ENGINES.values(), strict=True):
        try:
            adapter = make(case, device)
            there = [adapter.upload(x) for x in inputs]
            _check(adapter.with_copies(inputs), expected)
            _check([adapter.download(y) for y in adapter.run(there)], expected)
        except Exception as error:  # a peer may fail in any way, and the others are still worth timing
            if make is _fastinfer:
                raise
            timing.problem = (
                "not installed" if isinstance(error, ImportError) else " ".join(str(error).split())
            )
        else:
            watches.append((timing.with_copies, Stopwatch(adapter.with_copies, [inputs])))
            watches.append((timing.without_copies, Stopwatch(adapter.without_copies, [there])))
    for _ in range(ROUNDS):
        for samples, watch in watches:
            samples.extend(watch.turn(TURN_SECONDS))
    return timings


def _check(results: Sequence[Array], expected: Sequence[Array]) -> None:
    for got, want in zip(results, expected, strict=True):
        if got.shape != want.shape or not np.allclose(
            got, want, 0, _TOLERANCE * np.max(abs(want), initial=0)
        ):
            raise fastinfer.FastInferError("its results differ from the CPU's")


def table(timings: Sequence[Timing]) -> str:
    ours, rows = timings[0], [["engine", "with copies, µs", "relative", "without, µs", "relative"]]
    for timing in (each for each in timings if each.problem is None):
        rows.append([timing.engine])
        for own, base in (
            (timing.with_copies, ours.with_copies),
            (timing.without_copies, ours.without_copies),
        ):
            rows[-1] += [microseconds(own.median), f"{own.median / base.median:.2f}"]
    return "\n".join([columns(rows, "<>>>>"), *(f"{x.engine}: {x.problem}" for x in timings if x.problem)])
