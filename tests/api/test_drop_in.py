"""A program that was written for Keras keeps working."""

import io
import pickle
import sqlite3
import threading
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from reference import assert_close, normal, randomize

import fastinfer
from fastinfer.api import datasets
from fastinfer.runtime import progress

tf = pytest.importorskip("tensorflow")
A, B, COLUMN = normal(70, 3), normal(70, 2, seed=1), normal(70, 1, seed=2)


@pytest.fixture(scope="module", params=["keras", "tf_keras"])
def models(request):
    """By name: a Keras model, and the same one in fastinfer."""
    keras = pytest.importorskip(request.param)
    layers = keras.layers
    a, b, column = keras.Input((3,), name="a"), keras.Input((2,), name="b"), keras.Input((1,), name="column")
    both = layers.Concatenate()([a, b])
    y, z = layers.Dense(4, name="y")(both), layers.Dense(1, name="z")(both)
    mean = keras.ops.mean if hasattr(keras, "ops") else tf.reduce_mean
    originals = {
        "one": keras.Model(a, layers.Dense(2)(a)),
        "column": keras.Model(column, layers.Dense(2)(column)),
        "lists": keras.Model([a, b], [y, z]),
        "dicts": keras.Model({"a": a, "b": b}, {"y": y, "z": z}),
        "mixing": keras.Model(a, a - mean(a, axis=0)),
    }
    return keras, {name: (randomize(x), fastinfer.from_keras(x)) for name, x in originals.items()}


def batches(*arrays):
    return (tuple(x[i : i + 30] for x in arrays) for i in range(0, 70, 30))


def py_dataset(keras):
    class Batches(getattr(keras.utils, "PyDataset", keras.utils.Sequence)):
        def __len__(self):
            return 3

        def __getitem__(self, i):
            return A[30 * i : 30 * i + 30], COLUMN[30 * i : 30 * i + 30]

    return Batches()


CALLS = {
    "array": ("one", lambda m, keras: m.predict(A, verbose=0)),
    "float64": ("one", lambda m, keras: m.predict(A.astype("float64"), 16, 0)),
    "booleans": ("one", lambda m, keras: m.predict(A > 0, verbose=0)),
    "list of one": ("one", lambda m, keras: m.predict([A], verbose=0, callbacks=[])),
    "tensor": ("one", lambda m, keras: m.predict(tf.constant(A), verbose=0)),
    "DataFrame": ("one", lambda m, keras: m.predict(pd.DataFrame(A), verbose=0)),
    "Series": ("column", lambda m, keras: m.predict(pd.Series(COLUMN[:, 0]), verbose=0)),
    "SciPy sparse": ("one", lambda m, keras: m.predict(scipy.sparse.csr_matrix(A), verbose=0)),
    "sparse tensor": ("one", lambda m, keras: m.predict_on_batch(tf.sparse.from_dense(A))),
    "missing axis": ("column", lambda m, keras: m.predict(COLUMN[:, 0], verbose=0)),
    "surplus axis": ("one", lambda m, keras: m.predict(A[..., None], verbose=0)),
    "list": ("lists", lambda m, keras: m.predict([A, B], verbose=0)),
    "tuple": ("lists", lambda m, keras: m.predict((A, B), verbose=0)),
    "dict for a list": ("lists", lambda m, keras: m.predict({"b": B, "a": A}, verbose=0)),
    "dict": ("dicts", lambda m, keras: m.predict({"a": A, "b": B}, verbose=0)),
    "steps": ("one", lambda m, keras: m.predict(A, batch_size=8, steps=3, verbose=0)),
    "batch_size": ("mixing", lambda m, keras: m.predict(A, batch_size=9, verbose=0)),
    "predict_on_batch": ("mixing", lambda m, keras: m.predict_on_batch(A)),
    "call": ("one", lambda m, keras: m(A, training=False).numpy()),
    "call, then index": ("one", lambda m, keras: m(A)[3, 1].numpy()),
    "call, then arithmetic": ("mixing", lambda m, keras: (m(A) * 2)[1].numpy()),
    "call with dicts": ("dicts", lambda m, keras: {k: y.numpy() for k, y in m({"a": A, "b": B}).items()}),
    "generator": ("mixing", lambda m, keras: m.predict(batches(A), verbose=0)),
    "generator with labels": ("one", lambda m, keras: m.predict(batches(A, COLUMN), steps=2, verbose=0)),
    "generator of tuples": ("lists", lambda m, keras: m.predict(((x,) for x in batches(A, B)), verbose=0)),
    "PyDataset": ("mixing", lambda m, keras: m.predict(py_dataset(keras), verbose=0)),
    "tf.data": ("one", lambda m, keras: m.predict(tf.data.Dataset.from_tensor_slices(A).batch(9), verbose=0)),
    "endless tf.data of dicts": (
        "dicts",
        lambda m, keras: m.predict(
            tf.data.Dataset.from_tensor_slices(({"a": A, "b": B}, COLUMN)).repeat().batch(32),
            steps=3,
            verbose=0,
        ),
    ),
    "get_weights": ("lists", lambda m, keras: m.get_weights()),
    "a layer's weights": ("lists", lambda m, keras: m.get_layer("z").get_weights()),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_same_call_gives_the_same_result(models, name):
    keras, (model, call) = models[0], CALLS[name]
    models[1][model][0].make_predict_function(force=True)  # Keras relaxes the shapes that it has seen vary
    want, got = (call(each, keras) for each in models[1][model])
    assert type(got) is type(want)
    assert_close(got, want)


def test_the_same_attributes(models):
    for original, model in models[1].values():
        for read in (
            lambda m: (m.name, m.input_shape, m.output_shape, m.count_params()),
            lambda m: [(x.name, tuple(x.shape)) for x in m.inputs],
            lambda m: m.get_layer(index=-1).count_params(),
        ):
            assert read(model) == read(original)
    original, model = models[1]["lists"]
    assert [layer.name for layer in model.layers] == [layer.name for layer in original.layers]
    assert model.get_layer("y").output_shape == (None, 4)
    with pytest.raises(ValueError, match="'y', 'z'"):
        model.get_layer("absent")


@pytest.fixture
def model(models):
    return models[1]["one"][1]


def test_keras_only_calls_say_what_to_do(model):
    model.compile(optimizer="adam", loss="mse")
    for call, advice in [
        (lambda: model.fit(A, A, epochs=2), "set_weights"),
        (lambda: model.evaluate(A, A), "predict"),
        (lambda: model.load_weights("best.h5"), "weights="),
        (lambda: model(A, mask=A > 0), "input of the model"),
        (lambda: model.predict(A, callbacks=[object()]), "predict_on_batch"),
    ]:
        with pytest.raises(fastinfer.UnsupportedError, match=advice):
            call()


def test_the_result_of_a_call_is_an_array_like_any_other(models, model):
    y = model(A)
    assert type(model.predict(A)) is type(pickle.loads(pickle.dumps(y))) is np.ndarray
    assert f"{y[0, 0]:.3f}" == f"{y.numpy()[0, 0]:.3f}"
    assert_close(models[1]["lists"][1].predict([A, y]), models[1]["lists"][1].predict([A, y.numpy()]), 0)


def test_columns_of_mixed_and_nullable_types(model):
    frame = pd.DataFrame({"a": [True, False], "b": [0.5, 1.5], "c": pd.array([3, None], "Int64")})
    assert_close(model.predict(frame), model.predict(np.array([[1, 0.5, 3], [0, 1.5, np.nan]])), 0)


def test_pytorch_tensors_and_loaders(model):
    torch = pytest.importorskip("torch")
    x = torch.tensor(A, requires_grad=True)
    assert_close(model.predict(x), model.predict(A), 0)
    assert_close(model.predict(x.bfloat16()), model.predict(x.bfloat16().float()), 0)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, x), batch_size=16)
    assert_close(model.predict(loader), model.predict(A))


def test_a_large_sparse_matrix_is_never_dense_at_once(keras3):
    original = randomize(keras3.Sequential([keras3.Input((5000,)), keras3.layers.Dense(2)]))
    model, (kernel, bias) = fastinfer.from_keras(original), original.get_weights()
    x = scipy.sparse.random(10_001, 5000, 1e-4, "coo", "float32", np.random.default_rng(0))
    tracemalloc.start()
    got = model.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close(got, x @ kernel + bias)
    assert peak < 4 * 10_001 * 5000 / 5


@pytest.fixture
def always_overlapped(monkeypatch):
    monkeypatch.setattr(datasets, "_WORTH_A_THREAD", 0)


def test_the_next_batch_is_fetched_during_this_one(always_overlapped):
    second_is_fetched = threading.Event()

    def source():
        yield [A]
        second_is_fetched.set()
        yield [B]

    results = datasets.overlapped(lambda arrays, advance: second_is_fetched.wait(30), source())
    assert list(results) == [True, True]


def test_a_generator_may_reuse_its_array_and_stays_on_its_thread(model, always_overlapped):
    database, buffer = sqlite3.connect(":memory:"), np.empty((10, 3), "float32")

    def source():
        for first in range(0, 70, 10):
            database.execute("select 1")
            buffer[:] = A[first : first + 10]
            yield buffer

    remaining = source()
    assert_close(model.predict(remaining, steps=5), model.predict(A[:50]))
    assert_close(model.predict(remaining), model.predict(A[50:]))


def test_bad_datasets(model, always_overlapped):
    for dataset, message in [
        (iter([]), "no batch"),
        (iter([A, B]), r"batch 2 of the dataset: input 'a': expected shape \(None, 3\)"),
        (tf.data.Dataset.from_tensor_slices(A), "must be a batch"),
        (tf.data.Dataset.from_tensors(A).repeat(), "pass steps"),
    ]:
        with pytest.raises(fastinfer.InputError, match=message):
            model.predict(dataset)
    with pytest.raises(ZeroDivisionError):
        model.predict(A * (1 // n) for n in (1, 0))


@pytest.mark.parametrize(
    ("is_terminal", "is_long", "verbose", "shows"),
    [(True, True, "auto", True), (False, True, 1, False), (True, False, 1, False), (True, True, 0, False)],
)
def test_only_long_work_on_a_terminal_shows_progress(
    models, monkeypatch, is_terminal, is_long, verbose, shows
):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0 if is_long else 1e9)
    models[1]["mixing"][1].predict(A, verbose=verbose)
    models[1]["one"][1].predict(batches(A), verbose=verbose)
    assert ("32/70" in screen.getvalue(), "1 batches" in screen.getvalue()) == (shows, shows)
    assert shows or not screen.getvalue()
