"""An exported wheel answers as fastinfer does, with NumPy alone."""

import importlib
import itertools
import os
import platform
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, normal, randomize

import fastinfer
from fastinfer.cli import main
from fastinfer.util.nest import flatten, map_structure

DIGITS = Path(__file__).parents[2] / "examples/digits.keras"
NUMBERS = itertools.count()
_LEFT_OUT = ("PYTHONPATH", "OPENBLAS_CORETYPE")  # the latter may name instructions that an emulated CPU lacks
pytestmark = pytest.mark.skipif(not (find_spec("ziglang") or shutil.which("cc")), reason="needs a C compiler")


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """A function from a model to its wheel's package, imported."""

    def export(model):
        name = f"exported{next(NUMBERS)}"
        (wheel,) = model.export(tmp_path, name=name, format="wheel")
        zipfile.ZipFile(wheel).extractall(tmp_path / name)
        monkeypatch.syspath_prepend(tmp_path / name)
        return importlib.import_module(name)

    return export


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with NumPy and the package `digits`, as pip installs it."""
    folder = tmp_path_factory.mktemp("a site é")
    assert main(["export", str(DIGITS), "-o", str(folder), "--name", "digits", "--format", "wheel"]) == 0
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--target", folder / "site"]
    subprocess.run([*pip, *folder.glob("*.whl")], check=True, capture_output=True)
    for each in Path(np.__file__).parents[1].glob("numpy*"):
        (folder / "site" / each.name).symlink_to(each)
    return folder / "site"


def run_in(site, program, *prefix):
    prelude = f"import sys; sys.path.append({str(site)!r}); import numpy as np, digits\n"
    command = [*prefix, os.path.realpath(sys.executable), "-s", "-S", "-c", prelude + program]
    environment = {key: value for key, value in os.environ.items() if key not in _LEFT_OUT}
    return subprocess.check_output(command, text=True, timeout=300, env=environment, cwd=site).split()


def outcome(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except ValueError as error:
        return f"{type(error).__name__}: {error}"


def assert_answers_alike(package, model, *calls, **options):
    for x in calls:
        got, want = outcome(package.predict, x, **options), outcome(model.predict, x, **options)
        if isinstance(want, str) or isinstance(got, str):
            assert got == want
            continue
        described = [map_structure(lambda y: (type(y), y.dtype, y.shape), each) for each in (got, want)]
        assert described[0] == described[1]
        assert_close([y for y in flatten(got) if y.size], [y for y in flatten(want) if y.size])


@pytest.mark.skipif(sys.platform == "win32", reason="links to NumPy")
@pytest.mark.parametrize("cpu", [None, "Nehalem", pytest.param("Haswell", marks=pytest.mark.slow)])
def test_it_runs_with_numpy_alone_and_on_older_cpus(site, cpu):
    if cpu and not (shutil.which("qemu-x86_64") and platform.machine() == "x86_64"):
        pytest.skip("needs qemu-user")
    program = """
x = np.arange(640).reshape(10, 64) % 17
print(*digits.predict(x.tolist()).ravel(), 'digits._fastinfer.api' in sys.modules)
print(*digits.predict(x.astype("float16")).ravel())
"""
    words = run_in(site, program, *["qemu-x86_64", "-cpu", cpu] * bool(cpu))
    want = fastinfer.load(DIGITS).predict(np.arange(640).reshape(10, 64) % 17).ravel()
    assert words.pop(100) == "False"  # arrays and lists need none of that Python
    assert_close(np.array(words, "float32"), np.tile(want, 2))


@pytest.mark.slow
@pytest.mark.skipif(
    not shutil.which("qemu-x86_64") or platform.machine() != "x86_64", reason="needs qemu-user"
)
def test_a_wheel_for_one_cpu_refuses_an_older(site):
    (wheel,) = fastinfer.load(DIGITS).export(site, name="newer", format="wheel", cpu="haswell")
    zipfile.ZipFile(wheel).extractall(site)
    program = "try:\n    import newer\nexcept ImportError as error:\n    print(error)"
    assert "lacks" in run_in(site, program, "qemu-x86_64", "-cpu", "Nehalem")


def test_the_docs_show_the_real_handler():
    handler = (DIGITS.parent / "handler.py").read_text(encoding="utf-8")
    shown = handler[handler.index("import json") : handler.index("\n\nif __name__")]
    assert shown in (DIGITS.parents[1] / "docs/deploying.md").read_text(encoding="utf-8")


def test_arrays_lists_and_their_errors(exported):
    model = fastinfer.load(DIGITS)
    package, x = exported(model), normal(70, 64) * 9
    layouts = [
        x,
        x[:1],
        x[:0],
        x[::2],
        np.asfortranarray(x),
        x[..., None],
        np.ma.array(x),
        np.tile(x, (600, 2))[:, ::2],
    ]
    dtypes = [x.astype(each) for each in ("f8", "f2", ">f4", "i8", "i1", "u8", "bool", "c8", "U3", "O")]
    others = [
        [x],
        (x,),
        x.tolist(),
        [x.tolist()],
        [[1] * 64, [2**60] * 64],
        [[True] * 64],
        [x[0]],
        {model.input_names[0]: x},
    ]
    wrong = [
        x[0],
        x[:, 1:],
        [x, x],
        {"other": x},
        None,
        "text",
        3,
        [[1] * 64, [1]],
        [[1] * 63 + [None]],
        [],
        [[]],
    ]
    assert_answers_alike(package, model, *layouts, *dtypes, *others, *wrong)
    assert_answers_alike(package, model, x, x.tolist(), batch_size=7, steps=2, verbose=0)
    assert_close(package.predict(iter([x, x])), model.predict(iter([x, x])))
    assert_close(package.predict_on_batch(x.tolist()), model.predict(x))
    assert (package.input_shape, package.output_names) == (model.input_shape, model.output_names)
    assert "-> NDArray[np.float32]" in Path(package.__file__).read_text()
    with pytest.raises(package.InputError, match="threads must be"):
        package.set_threads(0)

    dense, strided = x.copy(), x[::2]
    counts = [sys.getrefcount(each) for each in (dense, strided, x.dtype)]
    for _ in range(100):
        package.predict(dense), package.predict(strided)
    assert [sys.getrefcount(each) for each in (dense, strided, x.dtype)] == counts


def test_dicts_open_sizes_and_failed_tests(keras3, exported):
    layers, hostile = keras3.layers, '"""\n\\ é {x}'
    ids, extra = keras3.Input((None,), dtype="int32", name="ids"), keras3.Input((3,), name=hostile)
    y = layers.LSTM(5)(layers.Conv1D(4, 3)(layers.Embedding(9, 4)(ids)))
    outputs = {hostile: layers.Concatenate()([y, extra]), "order": keras3.ops.argsort(extra)}
    model = fastinfer.from_keras(randomize(keras3.Model({"ids": ids, hostile: extra}, outputs)))
    numbers, x = np.arange(200).reshape(40, 5) % 9, normal(40, 3)
    calls = [{"ids": each, hostile: x} for each in (numbers, numbers + 1, numbers[:, :2], numbers[1:])]
    assert_answers_alike(
        exported(model), model, *calls, [x.tolist(), numbers.tolist()], [x], {"ids": numbers}, x
    )


def test_state_lasts_from_call_to_call(keras3, exported):
    inputs = keras3.Input((4, 2), batch_size=2)
    model = fastinfer.from_keras(randomize(keras3.Model(inputs, keras3.layers.GRU(3, stateful=True)(inputs))))
    package, x = exported(model), normal(2, 4, 2)
    first = package.predict(x)
    model.predict(x)
    assert_answers_alike(package, model, x, x[:1], x.tolist())
    assert not np.allclose(package.predict(x), first)
    package.reset_states()
    np.testing.assert_array_equal(package.predict(x), first)


def test_text(keras3, exported):
    layers = keras3.layers
    text, pair = keras3.Input((1,), dtype="string"), keras3.Input((2,), dtype="string")
    ids = [
        layers.TextVectorization(vocabulary=["the", "cat", "é", "the cat"], ngrams=2)(text),
        layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=3)(pair[:, :1]),
        layers.Hashing(11, salt=5)(pair),
    ]
    pooled = [layers.GlobalAveragePooling1D()(layers.Embedding(11, 3)(each)) for each in ids]
    model = fastinfer.from_keras(randomize(keras3.Model([text, pair], pooled)))
    pairs = [["a", "zebra"], ["ü", b"b"]]
    calls = [[texts, pairs] for texts in (["The cat, é!", "dog"], np.array(["cat", "the"]), ["", ""], [1, 2])]
    package = exported(model)
    assert_answers_alike(package, model, *calls)
    with pytest.raises(fastinfer.UnsupportedError, match="as a wheel"):
        model.export("unused")
    sources = [path.read_text() for path in Path(package.__file__).parent.rglob("*.py")]
    assert not any(
        word in source for source in sources for word in ("from fastinfer", "h5py", "import numba")
    )


@pytest.mark.slow
def test_text_in_a_saved_model(keras3, exported, tmp_path):
    vectorize = keras3.layers.TextVectorization(vocabulary=["the", "cat"], output_sequence_length=3)
    stack = [keras3.Input((), dtype="string"), vectorize, keras3.layers.Embedding(4, 2)]
    randomize(keras3.Sequential(stack)).export(tmp_path / "saved", verbose=False)
    model = fastinfer.load(tmp_path / "saved", signature="serving_default")
    assert_answers_alike(exported(model), model, ["The cat!", "a dog and the cat"], np.array(["cat"]), [1])


def test_weights_are_stored_once_and_threads_change_no_bit(keras3, exported, tmp_path):
    layers = keras3.layers
    stack = [layers.Conv2D(160, 3, activation="relu"), layers.Flatten(), layers.Dense(1)]
    model = fastinfer.from_keras(randomize(keras3.Sequential([keras3.Input((30, 30, 160)), *stack])))
    package, x = exported(model), normal(9, 30, 30, 160)
    installed = sum(path.stat().st_size for path in Path(package.__file__).parent.glob("*.*"))
    assert installed < 4 * model.count_params() + 300_000  # Winograd's filters alone would add 2.7 MB
    package.set_threads(1)
    want = package.predict(x)
    assert_close(want, model.predict(x))
    package.set_threads(3)
    with ThreadPoolExecutor(3) as pool:
        for got in pool.map(package.predict, [x] * 6):
            np.testing.assert_array_equal(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_narrow_weights_stay_narrow(keras3, exported, precision):
    stack = [keras3.Input((701,)), keras3.layers.Dense(803, "relu"), keras3.layers.Dense(130, use_bias=False)]
    model = fastinfer.from_keras(randomize(keras3.Sequential(stack)), precision=precision)
    package = exported(model)
    assert_answers_alike(package, model, normal(1, 701), normal(30, 701))
    installed = sum(path.stat().st_size for path in Path(package.__file__).parent.glob("*.*"))
    assert installed < {"bfloat16": 2, "int8": 1}[precision] * model.count_params() + 400_000


@pytest.mark.slow
def test_noise_follows_the_seed_or_differs_after_a_fork(keras3, exported):
    inputs, x = keras3.Input((64,)), np.ones((1, 64), "float32")
    original = keras3.Model(inputs, keras3.layers.Dropout(0.5)(inputs, training=True))
    seeded = fastinfer.from_keras(original, seed=3)
    assert_answers_alike(exported(seeded), seeded, x, x, x.tolist())
    package, (read, write) = exported(fastinfer.from_keras(original)), os.pipe()
    if not (child := os.fork()):
        os.write(write, package.predict(x).tobytes())
        os._exit(0)
    os.waitpid(child, 0)
    assert os.read(read, x.nbytes) != package.predict(x).tobytes()


@pytest.mark.slow
def test_new_weights_make_a_new_version_which_replaces_the_old(tmp_path):
    model = fastinfer.load(DIGITS)
    (named,) = model.export(tmp_path, name="My__Digits", format="wheel", version="1.2")
    (first,) = model.export(tmp_path, name="My__Digits", format="wheel")
    model.set_weights([-w for w in model.get_weights()])
    (second,) = model.export(tmp_path, name="My__Digits", format="wheel")
    assert named.name.startswith("my_digits-1.2-py3-none-") and first != second
    assert {*tmp_path.iterdir()} == {named, second}


def test_wrong_options(tmp_path, monkeypatch):
    model = fastinfer.load(DIGITS)
    for options in (
        {"name": "class"},
        {"name": "json"},
        {"name": "numpy"},
        {"version": "1/2"},
        {"format": "zip"},
    ):
        with pytest.raises(fastinfer.InputError):
            model.export(tmp_path, **{"format": "wheel"} | options)
    monkeypatch.setattr("fastinfer.export.linking.find_spec", lambda name: None)
    with pytest.raises(fastinfer.DeviceError, match=r"fastinfer\[export\]"):
        model.export(tmp_path, format="wheel", target="arm64-apple-darwin")
    assert not list(tmp_path.iterdir())
