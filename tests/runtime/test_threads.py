"""Threads change the time that a call takes, and nothing else."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reference import normal, randomize, save

import fastinfer
from fastinfer.runtime.cores import quotas

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    keras = pytest.importorskip("keras")
    layers = keras.layers
    stack = [
        layers.Conv2D(48, 3, activation="relu"),
        layers.Conv2D(48, 3, padding="same"),
        layers.SeparableConv2D(32, 3),
    ]
    stack += [layers.MaxPooling2D(), layers.Flatten(), layers.ReLU(), layers.Dense(300), layers.Softmax()]
    model = randomize(keras.Sequential([keras.Input((32, 32, 3)), *stack]))
    return save(model, tmp_path_factory.mktemp("model"), "keras")


def run_python(path, program):
    prelude = f"""
import os, signal, threading, time, numpy as np, fastinfer
model = fastinfer.load({str(path)!r}, threads=3)
x = np.ones((50, 32, 32, 3), "uint8")
def threads(): return len(os.listdir("/proc/self/task"))
"""
    return subprocess.check_output([sys.executable, "-c", prelude + program], text=True, timeout=120).split()


@pytest.mark.parametrize("rows", [1, 5, 61])
def test_the_bits_do_not_depend_on_the_thread_count(path, rows):
    x = normal(rows, 32, 32, 3).astype("float64")
    want = fastinfer.load(path, threads=1).predict(x)
    for threads in (2, 7):
        np.testing.assert_array_equal(fastinfer.load(path, threads=threads).predict(x), want)


def test_many_threads_call_one_model(path):
    model = fastinfer.load(path, threads=2)
    batches = [normal(1 + seed % 30, 32, 32, 3, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(8) as pool:
        for x, got in zip(batches, list(pool.map(model.predict, batches)), strict=True):
            np.testing.assert_array_equal(got, model.predict(x))


def test_a_call_sees_one_set_of_weights_while_others_are_swapped_in(path):
    model, x = fastinfer.load(path, threads=1), normal(2, 32, 32, 3)
    versions, expected = [model.get_weights(), [-weight for weight in model.get_weights()]], []
    for weights in versions:
        model.set_weights(weights)
        expected.append(model.predict(x).tobytes())
    with ThreadPoolExecutor(2) as pool:
        swaps = [pool.submit(model.set_weights, versions[i % 2]) for i in range(10)]
        while not all(swap.done() for swap in swaps):
            assert model.predict(x).tobytes() in expected
    assert [swap.exception() for swap in swaps] == [None] * 10
    assert model.predict(x).tobytes() == model.predict(x.tolist()).tobytes()


@on_linux
def test_the_pool_starts_for_large_work_only_and_survives_a_fork(path):
    program = """
small = fastinfer.load(model_path, threads=3)
before = threads()
small.predict(np.ones((8, 64)))
print(threads() - before)
want = model.predict(x)
print(threads() - before, flush=True)
if os.fork() == 0:
    print((model.predict(x) == want).all(), threads(), flush=True)
    os._exit(0)
os.wait()
""".replace("model_path", repr(__file__.replace("tests/runtime/test_threads.py", "examples/digits.keras")))
    assert run_python(path, program) == ["0", "2", "True", "3"]


@on_linux
def test_idle_workers_go_to_sleep(path):
    program = """
before = set(os.listdir("/proc/self/task"))
model.predict(x)
workers = set(os.listdir("/proc/self/task")) - before
while [open(f"/proc/self/task/{each}/stat").read().split()[2] for each in workers] != ["S", "S"]:
    time.sleep(0.01)
print("asleep")
"""
    assert run_python(path, program) == ["asleep"]


def test_a_long_call_releases_the_gil_and_can_be_interrupted(path):
    program = """
import sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs start with it ignored
sys.setswitchinterval(1000)  # the other thread runs only if the GIL is given up freely
many, started = np.zeros((300_000, 32, 32, 3), "uint8"), threading.Event()
threading.Thread(target=lambda: started.wait() and signal.raise_signal(signal.SIGINT)).start()
results = []
try:
    started.set()
    results.extend(map(model.predict, [many]))
except KeyboardInterrupt:
    print("interrupted", len(results))
"""
    assert run_python(path, program) == ["interrupted", "0"]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "250000 100000"}, [2.5]),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "max 100000"}, []),
        (
            {
                "proc/self/cgroup": "3:memory:/x\n2:cpu,cpuacct:/docker/x",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
            [0.5],
        ),
        ({}, []),
    ],
)
def test_container_quotas(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(quotas(tmp_path)) == expected
