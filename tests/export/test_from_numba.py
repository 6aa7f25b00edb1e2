import gc
import pickle

import numba
import numpy as np
import pytest
from numba.core.errors import TypingError
from reference import assert_close, normal, randomize

import fastinfer


@pytest.fixture(scope="module")
def compiled():
    """The function outlives its model. Its scratch memory is too large for the stack."""
    keras = pytest.importorskip("keras")
    x, ids = keras.Input((None, 3)), keras.Input((1,), dtype="int32")
    y = keras.layers.GRU(4)(keras.layers.Dense(300)(x))
    model = fastinfer.from_keras(randomize(keras.Model([x, ids], [y, keras.layers.Embedding(5, 2)(ids)])))
    inputs = normal(40, 20, 3), np.arange(40, dtype="int32")[:, None] % 5
    function, want = model.as_numba(), model.predict(list(inputs))
    model.set_weights([0 * w for w in model.get_weights()])
    del model
    gc.collect()
    return function, inputs, want


def test_in_a_parallel_loop_and_into_given_results(compiled):
    f, (x, ids), want = compiled

    @numba.njit(parallel=True)
    def row_by_row(x, ids, y, embedded):
        for i in numba.prange(len(x)):
            f(x[i : i + 1], ids[i : i + 1], y[i : i + 1], embedded[i : i + 1])

    results = [np.empty_like(y) for y in want]
    row_by_row(x, ids, *results)
    assert_close(results, want)


def test_other_dtypes_and_layouts_are_converted(compiled):
    f, (x, ids), want = compiled
    assert_close(numba.njit(lambda x, ids: f(x, ids))(np.asfortranarray(x, "float64"), ids.astype(int)), want)


def test_wrong_arguments(compiled):
    f, (x, ids), (y, embedded) = compiled
    y, embedded = y.copy(), embedded.copy()
    for arguments, words in [
        ((x[..., :2].copy(), ids, y, embedded), "input 0"),
        ((x, ids[:3], y, embedded), "input 1"),
        ((x[:, :0].copy(), ids, y, embedded), "input 0"),
        ((x, ids + 1, y, embedded), "not in the range"),
        ((x, ids, y[:3], embedded), "result 0"),
        ((x, ids, x.reshape(-1, 4)[:40], embedded), "share memory"),
    ]:
        with pytest.raises(fastinfer.InputError, match=words):
            f(*arguments)
    with pytest.raises(TypingError, match="input 0 must be"):
        f(x[0], ids)


def test_a_caller_cannot_be_pickled(compiled):
    f = compiled[0]
    with pytest.raises(TypeError, match="pickle the model"):
        pickle.dumps(numba.njit(lambda x, ids: f(x, ids)))


def test_a_stateful_model_is_refused(keras3):
    original = keras3.Sequential(
        [keras3.Input((2, 1), batch_size=1), keras3.layers.SimpleRNN(2, stateful=True)]
    )
    with pytest.raises(fastinfer.UnsupportedError, match="stateful"):
        fastinfer.from_keras(original).as_numba()


def test_an_error_comes_out_of_a_parallel_loop(compiled):
    f, (x, ids), (y, _) = compiled

    @numba.njit(parallel=True)
    def total(x, ids, results):
        found = 0.0
        for i in numba.prange(len(x)):
            found += f(x[i : i + 1], ids[i : i + 1], results[i : i + 1])[0].sum()
        return found

    for row in (0, 20, 39):  # on the caller's thread and on others
        wrong = ids.copy()
        wrong[row] = 5
        with pytest.raises(fastinfer.InputError, match="not in the range"):
            total(x, wrong, y.copy())
    for arguments, words in [((x, ids[:39], y.copy()), "input 1"), ((x, ids, y[:39].copy()), "result 0")]:
        with pytest.raises(fastinfer.InputError, match=words):
            total(*arguments)
    assert total(x, ids, y.copy()) == pytest.approx(y.sum(), abs=1e-4)
