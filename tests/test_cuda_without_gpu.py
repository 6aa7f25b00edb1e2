"""The GPU path without a GPU. Numba picks its simulator at import, hence the separate processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


def python(*arguments, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


@pytest.mark.parametrize("file", ["test_gpu_kernels.py", "test_gpu_models.py"])
def test_under_the_simulator(file):
    pytest.importorskip("numba_cuda")
    done = python("-m", "pytest", "-q", "--tb=short", TESTS / "cuda" / file, NUMBA_ENABLE_CUDASIM="1")
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-5000:]


def test_every_kernel_compiles_within_its_registers_and_its_precision():
    pytest.importorskip("numba_cuda")
    done = python(TESTS / "cuda" / "compile_only.py", PYTHONPATH=str(TESTS))
    assert done.returncode == 0, done.stderr[-5000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    kinds = {(kernel["name"].split()[-1].split("_")[0], *kernel["for"]) for kernel in kernels}
    expected = ("convert", "plain", "tiled", "rowwise", "loop", "network")
    assert kinds == {(kind, *capability) for kind in expected for capability in ((7, 5), (9, 0))}
    for kernel in kernels:
        sketch = kernel["name"].split()[0]
        assert kernel["spilled"] == 0, kernel
        if sketch != "trigonometry":  # NVIDIA's own sinf, cosf and tanf use both for a huge argument
            assert (bool(kernel["float64"]), kernel["stack"]) == (sketch == "doubles", 0), kernel


def test_no_gpu_is_an_error_that_says_what_to_install():
    model = TESTS / "cuda" / "models" / "dense.keras"
    done = python("-m", "fastinfer", "inspect", model, "--device", "cuda", CUDA_VISIBLE_DEVICES="")
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "fastinfer[cuda12]" in line
