"""What differs between systems, from end to end. These need no Keras, and are the short run under Wine."""

import ctypes
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from native import Sketch

import fastinfer
from fastinfer.cpu import cache, codegen
from fastinfer.graph import ops
from fastinfer.runtime.cores import performance_cores, usable_cores

EXAMPLES = Path(__file__).parents[2] / "examples"
LABELS, PIXELS = np.split(np.loadtxt(EXAMPLES / "digits.csv", delimiter=","), [1], axis=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An awkward name, for the model and the cache."""
    folder = tmp_path / "my modèles 数字"
    folder.mkdir()
    shutil.copy(EXAMPLES / "digits.keras", folder / "é 字.keras")
    monkeypatch.setenv("FASTINFER_CACHE_DIR", str(folder / "cache"))
    return folder


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=os.environ | variables)
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout.decode("latin-1")


def assert_knows_the_digits(probabilities):
    assert np.argmax(probabilities, 1).tolist() == LABELS.ravel().tolist()


def test_threads_change_no_bit(folder):
    x = np.tile(PIXELS.astype("int64"), (4000, 1))
    one, three = (fastinfer.load(folder / "é 字.keras", threads=n).predict(x) for n in (1, 3))
    assert_knows_the_digits(one[:5])
    np.testing.assert_array_equal(one, three)
    assert 1 <= usable_cores() <= os.cpu_count()


def test_large_stack_frames_and_the_c_library():
    s = Sketch()
    y = ops.matmul(ops.maximum(s.input(9000) + 0.1, 0), s.weight(9000, 48))  # lists its input on the stack
    s.check("auto", [ops.elementwise("atan", y)], {"n": 1}, {"n": 30})


def test_spawned_processes_share_pickles_and_race_for_the_cache(folder):
    model = fastinfer.load(folder / "é 字.keras")
    shutil.rmtree(folder / "cache")
    with ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool:
        for result in pool.map(model.predict, [PIXELS] * 3):
            assert_knows_the_digits(result)
    assert len([*(folder / "cache").iterdir()]) == 1


def test_an_entry_that_another_process_holds_open_costs_no_error(folder, monkeypatch):
    fastinfer.load(folder / "é 字.keras")
    (entry,) = (folder / "cache").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(codegen, "object_code", None)  # so this load is from the cache
        fastinfer.load(folder / "é 字.keras")
    entry.write_bytes(b"damaged")
    with entry.open("rb"):
        assert_knows_the_digits(fastinfer.load(folder / "é 字.keras").predict(PIXELS))
    assert [*(folder / "cache").iterdir()] == [entry]


@pytest.mark.parametrize(
    ("system", "variables", "expected"),
    [
        ("win32", {"LOCALAPPDATA": "local", "XDG_CACHE_HOME": "xdg"}, Path("local/fastinfer/Cache")),
        ("darwin", {"XDG_CACHE_HOME": ""}, Path.home() / "Library/Caches/fastinfer"),
        ("linux", {"XDG_CACHE_HOME": "xdg"}, Path("xdg/fastinfer")),
    ],
)
def test_the_cache_is_in_the_systems_own_place(system, variables, expected, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cache.default_folder(system) == expected


def test_only_performance_cores_count_on_apple_silicon():
    def sysctlbyname(name, value, size, new, new_size):
        value[0] = {b"hw.perflevel0.logicalcpu": 6}[name]
        return 0 if size[0] == ctypes.sizeof(ctypes.c_int) else -1

    assert performance_cores(sysctlbyname) == 6
    assert performance_cores(lambda *arguments: -1) is None


def test_a_stream():
    model, signal = fastinfer.load(EXAMPLES / "sensor.keras"), np.sin(np.arange(9.0)).reshape(1, 9, 1)
    stream = model.stream()
    stepped = np.stack([stream.step(signal[:, i]) for i in range(9)], 1)
    np.testing.assert_allclose(stepped, model.predict(signal), atol=1e-5)


def test_a_call_from_numba():
    assert_knows_the_digits(fastinfer.load(EXAMPLES / "digits.keras").as_numba()(PIXELS))


def test_ctrl_c_ends_a_long_call():
    program = f"""
import signal, sys, threading, numpy as np, fastinfer
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
model = fastinfer.load({str(EXAMPLES / "digits.keras")!r}, threads=1)
many, started = np.broadcast_to(np.float32(1), (20_000_000, 64)), threading.Event()
sys.setswitchinterval(1000)  # the other thread runs only if the GIL is given up freely
threading.Thread(target=lambda: started.wait() and signal.raise_signal(signal.SIGINT)).start()
results = []
try:
    started.set()
    results.extend(map(model.predict, [many]))
except KeyboardInterrupt:
    print("interrupted", len(results))
"""
    assert python("-c", program).split() == ["interrupted", "0"]


def test_the_commands_on_a_console_that_is_not_utf_8(folder):
    model, rows, scores = folder / "é 字.keras", folder / "lignes é.npz", folder / "résultats 字.csv"
    np.savez_compressed(rows, PIXELS)
    scores.write_text("to be replaced")
    commands = [
        ["predict", model, rows, "-o", scores],
        ["inspect", model],
        ["export", model, "-o", folder / "字"],
    ]
    listed = [[*map(str, command)] for command in commands]
    program = f"import sys; from fastinfer.cli import main; sys.exit(any(map(main, {listed!a})))"
    printed = python("-c", program, PYTHONIOENCODING="cp1252")
    assert "Dense" in printed and f"\\u5b57{os.sep}model.h" in printed
    assert_knows_the_digits(np.loadtxt(scores, delimiter=",", skiprows=1))


@pytest.mark.skipif(sys.platform != "win32", reason="runs elsewhere")
def test_the_server_says_what_windows_lacks(capsys):
    from fastinfer.cli import main

    assert main(["serve", str(EXAMPLES / "digits.keras")]) == 1
    assert "SO_REUSEPORT" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform != "linux", reason="a switch of Linux")
@pytest.mark.parametrize("backend", ["auto", "numba"])
def test_forbidden_executable_memory_is_an_error_with_an_empty_cache_and_a_full_one(folder, backend):
    program = f"""
import ctypes, os, fastinfer
path = {str(EXAMPLES / "digits.keras")!r}
if {backend == "auto"}:
    fastinfer.load(path)
if ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE, from Linux 6.3 on
    raise SystemExit(print("cannot"))
try:
    fastinfer.load(path, backend={backend!r}).predict([[0] * 64])
except fastinfer.DeviceError as error:
    print(error)
"""
    if (printed := python("-c", program)).strip() == "cannot":
        pytest.skip("this kernel cannot forbid it")
    assert "may not make memory executable" in printed


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs a free-threaded Python")
def test_the_gil_stays_off():
    program = f"""
import sys, numpy as np, fastinfer
from concurrent.futures import ThreadPoolExecutor
model, x = fastinfer.load({str(EXAMPLES / "digits.keras")!r}), np.ones((300, 64))
def work(number):
    if number % 50 == 0:
        model.set_weights(model.get_weights())
    return b"".join({{model.predict([x]).tobytes() for _ in range(20)}})
print(len(set(ThreadPoolExecutor(4).map(work, range(1000)))), sys._is_gil_enabled())
"""
    assert python("-c", program).split() == ["1", "False"]
