"""Exports for systems that cannot run here are checked as files. Those for Windows also run under Wine."""

import os
import shutil
import struct
import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest
from native import Sketch, planned
from reference import assert_close

import fastinfer
from fastinfer.cpu import codegen
from fastinfer.cpu.llvm import Library
from fastinfer.cpu.target import host_target
from fastinfer.export.linking import CSRC
from fastinfer.export.targets import SYSTEMS, export_targets, system_named
from fastinfer.graph import ops
from fastinfer.passes import Guards

DIGITS = Path(__file__).parents[2] / "examples/digits.keras"
needs_zig = pytest.mark.skipif(not find_spec("ziglang"), reason="needs the export extra")
MACH_O_64, ARM64, OBJECT, DYLIB = 0xFEEDFACF, 0x0100000C, 1, 6
BUILD_VERSION, CODE_SIGNATURE = 0x32, 0x1D


def load_commands(file, kind):
    """The commands of a Mach-O file for Apple silicon, by their numbers."""
    magic, cpu, _, found_kind, count = struct.unpack_from("<5I", file)
    assert (magic, cpu, found_kind) == (MACH_O_64, ARM64, kind)
    commands, place = {}, 32
    for _ in range(count):
        number, size = struct.unpack_from("<2I", file, place)
        commands[number], place = file[place + 8 : place + size], place + size
    return commands


@pytest.mark.parametrize(
    ("spellings", "name"),
    [
        ("x86_64 x86_64-linux x86_64-unknown-linux-gnu linux-amd64", "x86_64-linux-gnu"),
        ("aarch64 aarch64-linux-gnu linux-arm64", "aarch64-linux-gnu"),
        ("x86_64-unknown-linux-musl", "x86_64-linux-musl"),
        ("windows win_amd64 x86_64-pc-windows-msvc x86_64-w64-mingw32", "x86_64-windows"),
        ("macos aarch64-apple-darwin arm64-apple-macosx11.0 macos-arm64", "aarch64-macos"),
    ],
)
def test_spellings_of_a_target(spellings, name):
    assert {system_named(each).name for each in spellings.split()} == {name}


@pytest.mark.parametrize("target", ["x86_64-apple-darwin", "aarch64-windows", "armv7-linux-gnu", "linux", ""])
def test_unknown_targets(target):
    with pytest.raises(fastinfer.DeviceError, match="must be one of"):
        system_named(target)


def mach_o_network(s):
    y = ops.maximum(ops.matmul(s.input(5000) + 0.1, s.weight(5000, 50)), 0)  # its frame needs probes
    return ops.softmax(ops.tanh(ops.matmul(y, s.weight(50, 7))))


def test_the_code_that_a_mac_would_load_is_mach_o():
    s, (target,) = Sketch(), export_targets(SYSTEMS["aarch64-macos"], None, "float32")
    code = codegen.object_code(planned(s.graph(mach_o_network(s)), Guards(s.weights), target))
    assert BUILD_VERSION in load_commands(code, OBJECT)
    assert b"__text" in [each.name() for each in llvm.ObjectFileRef.from_data(code).sections()]
    assert Library(code, target).address("run")  # LLVM has resolved all its relocations


@pytest.mark.skipif(host_target().isa != "neon", reason="runs ARM code")
def test_mach_o_code_runs_on_any_arm(monkeypatch):
    s, (target,) = Sketch(), export_targets(SYSTEMS["aarch64-macos"], None, "float32")
    monkeypatch.setattr("native.runnable_targets", lambda: {"neon": target})
    s.check("neon", [mach_o_network(s)], {"n": 1}, {"n": 14})


@needs_zig
@pytest.mark.parametrize("target", ["aarch64-macos", "x86_64-windows-gnu"])
def test_csrc_is_plain_c11(target, tmp_path):
    (tmp_path / "all.c").write_text(
        "".join(f'#include "{CSRC / name}.c"\n' for name in ("batch", "convert", "pool"))
    )
    flags = [
        "-std=c11",
        "-pedantic",
        "-Wall",
        "-Wvla",
        "-Werror",
        "-Wno-gnu-zero-variadic-macro-arguments",
        "-c",
    ]
    for source in ("all.c", CSRC / "embedded.c"):
        command = [sys.executable, "-m", "ziglang", "cc", "-target", target, *flags, source, "-o", "all.o"]
        subprocess.run(command, cwd=tmp_path, check=True)


@needs_zig
@pytest.mark.slow
@pytest.mark.parametrize("target", SYSTEMS)
def test_every_target_links(target, tmp_path):
    model, system = fastinfer.load(DIGITS), SYSTEMS[target]
    written = [path.name for path in model.export(tmp_path, target=target)]
    (wheel,) = model.export(tmp_path, format="wheel", target=target)
    assert len(written) == 4 and wheel.name.endswith(f"-py3-none-{system.wheel_tag}.whl")
    name = system.shared_library("model")
    for library in ((tmp_path / name).read_bytes(), zipfile.ZipFile(wheel).read(f"model/{name}")):
        if system.kernel == "macos":
            commands = load_commands(library, DYLIB)
            assert CODE_SIGNATURE in commands  # Apple silicon loads nothing without one
            assert struct.unpack_from("<2I", commands[BUILD_VERSION]) == (1, 11 << 16)  # macOS 11
        else:
            assert library.startswith(b"MZ" if system.kernel == "windows" else b"\x7fELF")


@needs_zig
@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, ["wine", "micromamba", "uv"])), reason="needs Wine and its Python"
)
def test_exports_for_windows_run_under_wine_with_numpy_alone(tmp_path):
    model, folder = fastinfer.load(DIGITS), tmp_path / "windows"
    (wheel,) = model.export(tmp_path, name="digits", format="wheel", target="x86_64-windows")
    model.export(tmp_path, name="net", target="x86_64-windows")
    subprocess.run([DIGITS.parents[1] / ".ci/windows-python", folder, wheel], check=True)
    program = """
import ctypes, numpy as np, digits
x, y = np.arange(640, dtype="f").reshape(10, 64) % 17, np.empty((10, 10), "f")
net, rows = ctypes.CDLL("./net.dll"), ctypes.c_int64(10)
assert net.net_predict(rows, x.ctypes, y.ctypes, np.empty(net.net_scratch_bytes(rows), "B").ctypes) == 0
np.save("y.npy", [y, digits.predict(x), digits.predict(np.tile(x, (5000, 1)).astype("f2"))[-10:]])
"""
    environment = os.environ | {"PYTHONPATH": ""}
    done = subprocess.run(
        [folder / "run", "-c", program], input=b"", capture_output=True, cwd=tmp_path, env=environment
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    assert_close(list(np.load(tmp_path / "y.npy")), [model.predict(np.arange(640).reshape(10, 64) % 17)] * 3)
