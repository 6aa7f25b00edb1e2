"""What NVIDIA's compilers make of the kernels. These need FASTINFER_TEST_GPU=ptx."""

import re
import subprocess
from importlib import metadata

import numpy as np
import pytest
import sketches

from fastinfer import InputError
from fastinfer.cuda.arrays import uploaded
from fastinfer.graph import ops


def planned_kernels(driver):
    if not hasattr(driver, "ptx"):
        pytest.skip("it needs FASTINFER_TEST_GPU=ptx")
    driver.ptx.clear()
    return driver.ptx


def assert_lean(ptx, folder, has_doubles=False):
    """It stays within its registers, and float32 stays float32."""
    assert bool(re.search(r"\.f64\b", ptx)) == has_doubles
    ptxas = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
    (folder / "k.ptx").write_text(ptx)
    for target in ("sm_75", "sm_90"):
        command = [ptxas, "-v", f"-arch={target}", "k.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report


QUICK = ["dense", "small_network", "long_rows", "recurrence", "scalar_functions", "doubles"]


@pytest.mark.parametrize(
    "sketch",
    [pytest.param(x, marks=[] if x.__name__ in QUICK else pytest.mark.slow) for x in sketches.SKETCHES],
)
def test_compiled_kernels_are_right_and_lean(sketch, driver, scale, tmp_path):
    kernels = planned_kernels(driver)
    sketches.check(sketch, scale)
    assert kernels
    for ptx in kernels.values():
        if sketch is not sketches.trigonometry:  # NVIDIA's sinf, cosf and tanf use both for a huge argument
            assert_lean(ptx, tmp_path, sketch is sketches.doubles)


def test_the_compiled_conversion_and_test(device, driver, tmp_path):
    kernels, x = planned_kernels(driver), np.array([[1.5, -2, 3]], "float16")
    engine = sketches.engine_for(
        lambda s: [ops.check(s.input(3, dtype="int32"), s.inputs[0] > 3, "too large")]
    )
    assert engine.run([uploaded(device, x)])[0].copy_to_host().tolist() == [[1, -2, 3]]
    with pytest.raises(InputError, match="too large"):
        engine.run([uploaded(device, x + 1)])
    for ptx in kernels.values():
        assert_lean(ptx, tmp_path)
