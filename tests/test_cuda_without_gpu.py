"""The GPU path without a GPU. A process has one driver and one kind of Numba, hence the separate ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from native import Sketch

from fastinfer.cuda import tuning
from fastinfer.cuda.plan import Plan
from fastinfer.cuda.products import partial_sums
from fastinfer.cuda.steps import MULTIPROCESSORS
from fastinfer.graph import dims, ops

TESTS = Path(__file__).parent
H100 = {str(MULTIPROCESSORS): 132}


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def assert_tests_pass(*arguments, **environment):
    pytest.importorskip("numba_cuda")
    done = python("-m", "pytest", "-q", "--tb=short", *arguments, **environment)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:]


def test_under_the_simulator():
    assert_tests_pass(TESTS / "cuda", NUMBA_ENABLE_CUDASIM="1")


def test_compiled():
    assert_tests_pass(TESTS / "cuda" / "test_gpu_compiled.py", FASTINFER_TEST_GPU="ptx")


@pytest.mark.slow
@pytest.mark.parametrize(("package", "way"), [("numba_cuda", "ptx"), ("numba_cuda_mlir", "mlir")])
def test_everything_compiled(package, way):
    pytest.importorskip(package)
    assert_tests_pass(TESTS / "cuda", "-m", "slow or not slow", FASTINFER_TEST_GPU=way)


def test_a_first_load_and_a_second(tmp_path):
    pytest.importorskip("numba_cuda")
    arguments = TESTS / "cuda" / "first_load.py", tmp_path, TESTS / "cuda" / "models" / "dense.keras"
    runs = [python(*arguments, FASTINFER_CACHE_DIR=str(tmp_path / "cache")) for _ in range(2)]
    assert not any(done.returncode for done in runs), [done.stderr for done in runs]
    first, second = (json.loads(done.stdout) for done in runs)
    for seen in (first, second):
        assert seen["launched"] and not seen["violation"] and seen["contexts"] == [False, True]
        assert "CUDA_ERROR_NO_DEVICE" in seen["no device"]
    assert "numba" in first["compilers"] and not second["compilers"]
    assert "compute capability 3.5" in first["too old"] and first["too new"] is None


def plan_of(s, *outputs):
    return Plan.of(s.optimized(*outputs), tuning.DEFAULT)


@pytest.mark.parametrize(("depth", "columns"), [(33, 2000), (784, 1024), (4608, 512), (50_000, 1), (576, 64)])
def test_a_product_fills_the_gpu_wherever_its_work_allows(depth, columns):
    s = Sketch()
    plan = plan_of(s, ops.matmul(s.input(depth), s.weight(depth, columns, value=1)))
    for rows in [*range(1, 400, 7), *np.geomspace(400, 100_000, 40).astype(int).tolist()]:
        (stage, sizes), *joining = plan.launches(H100 | {"n": rows})
        blocks, smallest_pieces = dims.evaluate(stage.blocks, sizes), -(-rows // 32) * -(-columns // 32)
        assert blocks >= min(132, smallest_pieces * (depth // 32))
        assert not joining or blocks * 32 * 32 * 8 <= dims.evaluate(partial_sums(plan.tuning).nbytes, sizes)
    assert not joining


def test_a_small_network_spreads_its_rows_over_the_gpu():
    s = Sketch()
    (stage,) = plan_of(s, ops.matmul(s.input(8), s.weight(8, 8))).stages
    blocks = [dims.evaluate(stage.blocks, H100 | {"n": rows}) for rows in (1, 132, 1000, 16_000)]
    assert blocks == [1, 132, 143, 1000]


def test_a_sum_of_many_inputs_is_a_few_narrow_kernels():
    s = Sketch()
    plan = plan_of(s, sum(s.input(4) * (i + 2) for i in range(200)))
    assert len(plan.kernels) <= 3 and max(len(x.parameters) for x in plan.kernels) < 50


def test_more_columns_and_layers_need_no_more_kernels():
    def kernels(count):
        s = Sketch()
        ids = [ops.check(s.input(1, dtype="int32"), s.inputs[-1] >= i + 2, "bad id") for i in range(count)]
        vectors = [ops.reshape(ops.gather(s.weight(i + 2, 3), x), (dims.BATCH, 3)) for i, x in enumerate(ids)]
        x = ops.concat([*vectors, *(ops.tanh(s.input(1) * (i + 2)) for i in range(count))], 1)
        for width in range(130, 130 + count):
            x = ops.tanh(ops.matmul(x, s.weight(x.shape[1], width)))
        return len(plan_of(s, x).kernels)

    assert kernels(9) == kernels(24) < 16


def test_no_gpu_is_an_error_that_says_what_to_install():
    model = TESTS / "cuda" / "models" / "dense.keras"
    done = python("-m", "fastinfer", "inspect", model, "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "fastinfer[cuda12]" in line
