"""Compiles every kind of kernel, with no GPU, and prints what each is made of as JSON Lines."""

import json
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import numba.cuda.dispatcher
import sketches
from native import Sketch

from fastinfer.cuda import arrays, tuning
from fastinfer.cuda.driver import cuda
from fastinfer.cuda.plan import Plan

PTXAS = next(file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")


def kernels(names):
    yield "convert", arrays.converter(2, "float32"), "void(float32[:, :], int32[::1])"
    for sketch in sketches.SKETCHES:
        if sketch.__name__ in names or not names:
            s = Sketch()
            outputs, _ = sketch(s, 17)
            for stage in Plan.of(s.optimized(*outputs), tuning.DEFAULT).stages:
                yield f"{sketch.__name__} {stage.name}", stage.kernel, stage.signature


def describe(kernel, signature, capability):
    ptx, _ = cuda.compile_ptx(kernel, signature, device=False, abi="numba", cc=capability)
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "k.ptx").write_text(ptx)
        command = [PTXAS, "-v", f"-arch=sm_{capability[0]}{capability[1]}", "k.ptx"]
        report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return {
        "float64": sorted(set(re.findall(r"\b[\w.]+\.f64\b[\w.]*", ptx))),
        "spilled": sum(map(int, re.findall(r"(\d+) bytes spill", report))),
        "stack": max(map(int, re.findall(r"(\d+) bytes stack frame", report))),
        "registers": int(re.search(r"Used (\d+) registers", report)[1]),
    }


if __name__ == "__main__":
    # Numba asks the current GPU what to compile a called function for. Such a function only becomes LLVM IR.
    numba.cuda.dispatcher.get_current_device = lambda: SimpleNamespace(compute_capability=(7, 5))
    for name, kernel, signature in kernels(sys.argv[1:]):
        for capability in ((7, 5), (9, 0)):
            print(
                json.dumps({"name": name, "for": capability} | describe(kernel, signature, capability)),
                flush=True,
            )
