"""A process imports only what it needs, since imports are most of the time to a first result."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

DIGITS = Path(__file__).parents[2] / "examples/digits.keras"


def imported_by(program, among):
    command = [sys.executable, "-c", f"{program}\nimport sys; print(*sys.modules)"]
    modules = subprocess.check_output(command, text=True, env=os.environ | {"FASTINFER_DEBUG": ""}).split()
    return {name for name in among if name in modules}


def test_the_runtime_needs_no_compiler_and_no_file_reader():
    program = "import fastinfer.runtime.native, fastinfer.runtime.cpu_engine, fastinfer.runtime.loader"
    assert not imported_by(
        program, ["llvmlite", "h5py", "fastinfer.graph", "fastinfer.formats", "fastinfer.cpu"]
    )


def test_a_full_cache_needs_no_code_generator(tmp_path, monkeypatch):
    monkeypatch.setenv("FASTINFER_CACHE_DIR", str(tmp_path))
    program = f"import fastinfer; fastinfer.load({str(DIGITS)!r}, backend='%s').predict([[0.0] * 64])"
    generators = {"fastinfer.cpu.emit", "fastinfer.cpu.tuned", "fastinfer.cpu.vector"}
    if platform.machine() in ("x86_64", "AMD64"):  # elsewhere, LLVM loads the code
        generators.add("llvmlite")
    assert imported_by(program % "auto", generators) == generators
    assert not imported_by(program % "auto", [*generators, "numba"])
    assert imported_by(program % "numba", ["numba"])
    assert not imported_by(program % "numba", [*generators, "numba"])


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_waits_for_our_lock_before_it_takes_h5pys():
    program = """
import os, signal, threading, time
from fastinfer.util.fork_lock import unforked
import fastinfer.formats, h5py

def read():
    with unforked:
        is_inside.set()
        time.sleep(0.2)
        h5py.h5p.create(h5py.h5p.FILE_ACCESS)

signal.alarm(30)
is_inside = threading.Event()
threading.Thread(target=read).start()
is_inside.wait()
for _ in range(2):
    if not os.fork():
        with unforked:
            os._exit(0)
    assert os.wait()[1] == 0
with unforked:
    pass
"""
    subprocess.run([sys.executable, "-W", "ignore", "-c", program], check=True)
