"""Models in other processes: pickled, copied, forked and spawned."""

import copy
import io
import json
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import joblib
import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize, save

import fastinfer
from fastinfer import pickling
from fastinfer.cpu.target import runnable_targets

DIGITS = Path(__file__).parents[2] / "examples" / "digits.keras"
PIXELS = np.random.default_rng(0).integers(0, 17, (5, 64)).astype("float32")

needs_fork = pytest.mark.skipif(sys.platform == "win32", reason="forks")


@pytest.fixture(scope="module")
def digits():
    return fastinfer.load(DIGITS)


@pytest.mark.parametrize("version", range(1, pickling.VERSION + 1))
def test_pickles_of_every_format_open(version):
    """Each file holds models, each with an input and Keras's result for it. They are never written again."""
    cases = pickle.loads((Path(__file__).parent / "pickles" / f"{version}.pickle").read_bytes())
    assert len(cases) >= 4
    for model, x, want in cases:
        assert_close(model.predict(x), want)


def test_pickles_of_files_that_are_now_refused_as_ambiguous_predict_as_they_did():
    with pytest.warns(UserWarning, match="as when it was pickled") as warned:
        cases = pickle.loads((Path(__file__).parent / "pickles" / "2-ambiguous.pickle").read_bytes())
    assert len(warned) == len(cases) == 4
    for model, x, want in cases:
        assert_close(copy.copy(model).predict(x), want)


def test_a_pickle_names_nothing_that_may_move(digits):
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(pickle.dumps(digits))).load()
    assert {name for name in named if not name.startswith("numpy")} == {"fastinfer.pickling.restore"}


def test_a_pickle_from_the_future_is_refused(digits, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickling, "VERSION", pickling.VERSION + 1)
        pickled = pickle.dumps(digits)
    with pytest.raises(fastinfer.ModelFileError, match="upgrade"):
        pickle.loads(pickled)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_the_current_weights_and_state_and_goes_its_own_way(keras, duplicate, tmp_path):
    layers = [keras.Input((2, 3), batch_size=4), keras.layers.LSTM(5, stateful=True), keras.layers.Dense(2)]
    original, x = keras.Sequential(layers), normal(4, 2, 3)
    model = fastinfer.load(path := save(original, tmp_path, "h5"))
    path.unlink()
    model.set_weights(randomize(original, seed=1).get_weights())
    assert_close(model.predict(x), keras_result(original, x))
    twin, second = duplicate(model), keras_result(original, x)
    assert_close(twin.predict(x), second)
    twin.set_weights([np.zeros_like(weight) for weight in twin.get_weights()])
    assert_close(model.predict(x), second)


def test_a_model_with_no_input_shape_pickles_after_its_first_call(keras2, tmp_path):
    original, x = keras2.Sequential([keras2.layers.Dense(2)]), normal(5, 4)
    (tmp_path / "model.json").write_text(original.to_json())
    want = original(x).numpy()
    original.save_weights(tmp_path / "weights.h5")
    model = fastinfer.load(tmp_path / "model.json", weights=tmp_path / "weights.h5")
    with pytest.raises(fastinfer.InputError, match="call predict once"):
        pickle.dumps(model)
    model.predict(x)
    assert_close(copy.copy(copy.copy(model)).predict(x), want)


def test_copies_share_their_noise_only_with_a_seed(keras3):
    x = keras3.Input((64,))
    original = keras3.Model(x, keras3.layers.Dropout(0.5)(x, training=True))
    for seed in (None, 7):
        model = fastinfer.from_keras(original, seed=seed)
        first, second = (copy.copy(model).predict(PIXELS) for _ in range(2))
        assert np.array_equal(first, second) == (seed is not None)


def test_a_pickle_is_compiled_for_the_cpu_that_opens_it(digits, monkeypatch):
    pickled = pickle.dumps(digits)
    for isa in runnable_targets():
        monkeypatch.setenv("FASTINFER_ISA", isa)
        model = pickle.loads(pickled)
        assert model._built.build.plan.target.isa == isa
        assert_close(model.predict(PIXELS), digits.predict(PIXELS))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessing(digits, method):
    with multiprocessing.get_context(method).Pool(2) as pool:
        results = pool.map_async(digits.predict, [PIXELS, PIXELS[:2]]).get(120)
    assert_close(results, [digits.predict(PIXELS), digits.predict(PIXELS[:2])], 0)


FORK_WHILE_COMPILING = """
import os, signal, sys, threading, time, llvmlite.binding as llvm, fastinfer.cpu.llvm
is_compiling = threading.Event()

def slow_passes(*_):
    with llvm.ffi.lib._lock:
        is_compiling.set()
        time.sleep(0.3)

fastinfer.cpu.llvm._run_passes = slow_passes
threading.Thread(target=fastinfer.load, args=sys.argv[1:]).start()
assert is_compiling.wait(60)
if os.fork() == 0:
    signal.alarm(60)
    print(fastinfer.load(sys.argv[1]).output_shape, flush=True)
    os._exit(0)
os.wait()
"""


@needs_fork
def test_a_fork_while_another_thread_compiles():
    command = [sys.executable, "-c", FORK_WHILE_COMPILING, DIGITS]
    environment = os.environ | {"FASTINFER_CACHE_DIR": ""}
    assert subprocess.check_output(command, env=environment, text=True) == "(None, 10)\n"


FORK_WHILE_FREEING = """
import os, signal, sys, threading, time, llvmlite.binding as llvm, fastinfer.cpu.llvm
is_freeing = threading.Event()

def slow_destructor():
    with llvm.ffi.lib._lock:
        is_freeing.set()
        time.sleep(0.3)

threading.Thread(target=slow_destructor).start()
assert is_freeing.wait(60)
child = os.fork()
signal.alarm(60)
print(fastinfer.load(sys.argv[1]).output_shape, flush=True)
os.waitpid(child, 0) if child else os._exit(0)
"""

FORK_WHILE_IMPORTING = """
import os, signal, sys, threading, time, fastinfer
from fastinfer.util.fork_lock import register_hooks, unforked
is_loading = threading.Event()

def first_load():
    with unforked:
        is_loading.set()
        time.sleep(0.3)
        register_hooks()

threading.Thread(target=first_load).start()
assert is_loading.wait(60)
child = os.fork()
signal.alarm(60)
print(fastinfer.load(sys.argv[1]).output_shape, flush=True)
os.waitpid(child, 0) if child else os._exit(0)
"""


@needs_fork
@pytest.mark.parametrize("script", [FORK_WHILE_FREEING, FORK_WHILE_IMPORTING], ids=["freeing", "importing"])
def test_parent_and_child_load_after_an_untimely_fork(script):
    environment = os.environ | {"FASTINFER_CACHE_DIR": ""}
    printed = subprocess.check_output([sys.executable, "-c", script, DIGITS], env=environment, text=True)
    assert printed.count("(None, 10)") == 2


FORK_WHILE_LOADING = """
import os, signal, sys, threading, fastinfer
model, stop = fastinfer.load(sys.argv[1]), threading.Event()

def work():
    model.set_weights(model.get_weights())
    fastinfer.load(sys.argv[1])

def keep_working():
    while not stop.is_set():
        work()

threads = [threading.Thread(target=keep_working) for _ in range(2)]
[thread.start() for thread in threads]
signal.alarm(200)
for _ in range(30):
    if not (child := os.fork()):
        signal.alarm(60)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
stop.set()
"""


@needs_fork
def test_forks_while_other_threads_load_and_set_weights():
    subprocess.run([sys.executable, "-W", "ignore", "-c", FORK_WHILE_LOADING, DIGITS], check=True)


def test_joblib(digits, tmp_path):
    joblib.dump(digits, tmp_path / "model.joblib")
    model = joblib.load(tmp_path / "model.joblib", mmap_mode="r")
    results = joblib.Parallel(2, max_nbytes=100)(joblib.delayed(model)(PIXELS) for _ in range(3))
    assert_close(results, [digits.predict(PIXELS)] * 3, 0)


APP = """
import json, numpy as np, fastinfer
model, many = fastinfer.load({path!r}, threads=2), np.tile(np.array({pixels}, "float32"), (20_000, 1))
model.predict(many)  # the threads start before the fork

def app(environ, start_response):
    start_response("200 OK", [])
    return [json.dumps(model.predict(many)[-5:].tolist()).encode()]
"""


def test_a_preloading_gunicorn(digits, tmp_path):
    pytest.importorskip("gunicorn")
    (tmp_path / "app.py").write_text(APP.format(path=str(DIGITS), pixels=PIXELS.tolist()))
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = ["gunicorn", "--preload", "-w", "2", "-b", f"fd://{listener.fileno()}", "app:app"]
        environment = os.environ | {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
        with subprocess.Popen(
            [sys.executable, "-m", *command], cwd=tmp_path, env=environment, pass_fds=[listener.fileno()]
        ) as server:
            try:
                for _ in range(4):
                    with direct.open(f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60) as reply:
                        assert_close(np.array(json.load(reply), "float32"), digits.predict(PIXELS))
            finally:
                server.terminate()
