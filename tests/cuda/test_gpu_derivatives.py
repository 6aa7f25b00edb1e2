"""Derived models on the GPU, against the same on the CPU."""

import numpy as np
import pytest
from reference import assert_close
from test_gpu_models import MODELS, case

import fastinfer
from fastinfer.util.nest import flatten


@pytest.mark.parametrize(
    "name",
    [
        "dense",
        pytest.param("image", marks=pytest.mark.slow),
        pytest.param("recurrent", marks=pytest.mark.slow),
    ],
)
def test_gradient(name):
    model, x, _ = case(name)
    on_cpu = fastinfer.load(MODELS / f"{name}.keras")
    given = [x, *(np.cos(5 * y) for y in flatten(on_cpu.predict(x)))]
    assert_close(model.gradient().predict(given), on_cpu.gradient().predict(given), 1e-4)


def test_jacobian():
    model, x, _ = case("dense")
    assert_close(
        model.jacobian().predict(x[:1]), fastinfer.load(MODELS / "dense.keras").jacobian().predict(x[:1])
    )
