"""`model.jacobian()` and `model.gradient()` give ordinary models."""

import ctypes
import pickle
import shutil

import numba
import numpy as np
import pytest
from reference import assert_close, normal, randomize
from side_by_side import side_by_side
from tapes import assert_gradient_matches, taped_gradients, taped_jacobians

import fastinfer
from fastinfer import InputError, UnsupportedError

X = normal(5, 4)


@pytest.fixture(scope="module")
def original():
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(6, "tanh", name="hidden"), keras.layers.Dense(3, "softmax", name="y")]
    return randomize(keras.Sequential([keras.Input((4,), name="x"), *layers]))


@pytest.fixture(scope="module")
def model(original):
    return fastinfer.from_keras(original)


def test_jacobian_gradient_and_hessian(original, model):
    import tensorflow as tf

    def with_jacobian(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = original(x)
        return [y, tape.batch_jacobian(y, x, experimental_use_pfor=False)]

    want = taped_jacobians(with_jacobian, X)
    assert_close(model.jacobian().predict(X), want[:2])
    assert_close(model.jacobian().jacobian().predict(X), want)
    assert_gradient_matches(model.gradient().predict, original, X)
    assert model.jacobian() is model.jacobian()
    assert model.jacobian().jacobian().output_names == ["y", "d_y_d_x", "d_y_d_x_1", "d_d_y_d_x_d_x"]
    assert (model.gradient().input_names, model.gradient().output_names) == (
        ["x", "y_gradient"],
        ["y", "x_gradient"],
    )
    assert model.jacobian().output_shape == [(None, 3), (None, 3, 4)]


def test_weights_go_from_a_model_to_its_derivatives_only(original):
    model = fastinfer.from_keras(original)
    jacobian, before = model.jacobian(), model.jacobian().predict(X)
    doubled = [2 * w if i == 0 else w for i, w in enumerate(model.get_weights())]
    model.set_weights(doubled)
    y, j = jacobian.predict(X / 2)
    assert_close([y, j / 2], before)
    jacobian.set_weights(original.get_weights())
    model.set_weights(doubled)
    assert_close(jacobian.predict(X), before)
    assert_close(model.jacobian().predict(X / 2), [y, j])


def test_a_pickle_holds_the_recipe(model):
    derived, v = model.gradient(wrt=["hidden", "x"]), normal(5, 3)
    data = pickle.dumps(derived)
    assert data.count(b"fastinfer") == 1  # the name of `restore`
    assert_close(pickle.loads(data).predict([X, v]), derived.predict([X, v]), 0)


def test_from_numba(model):
    function = model.jacobian().as_numba()
    assert_close(list(numba.njit(lambda x: function(x))(X)), model.jacobian().predict(X), 0)


def test_from_c(model, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("it needs a C compiler")
    model.jacobian().export(tmp_path, cpu="native")
    library, results = (
        ctypes.CDLL(tmp_path / "libmodel.so"),
        [np.empty_like(y) for y in model.jacobian().predict(X)],
    )
    scratch = np.empty(library.model_scratch_bytes(ctypes.c_int64(len(X))), "uint8")
    pointers = [ctypes.c_void_p(x.ctypes.data) for x in (X, *results, scratch)]
    assert library.model_predict(ctypes.c_int64(len(X)), *pointers) == 0
    assert_close(results, model.jacobian().predict(X))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"backend": "numba"}, {"precision": "int8"}, {"precision": "float64"}], ids=str
)
def test_other_options(original, model, options):
    got = fastinfer.from_keras(original, **options).jacobian().predict(X)
    assert_close([y.astype("float32") for y in got], model.jacobian().predict(X))


def test_a_sequential_model_still_takes_other_lengths(keras3):
    original = randomize(
        keras3.Sequential([keras3.Input((3, 2)), keras3.layers.Conv1D(2, 2, activation="tanh")])
    )
    assert_gradient_matches(fastinfer.from_keras(original).gradient().predict, original, normal(2, 5, 2))


def test_several_inputs_and_outputs(keras):
    layers = keras.layers
    inputs = {"b": keras.Input((None, 2)), "a": keras.Input((1,)), "ids": keras.Input((2,), dtype="int32")}
    embedded = layers.GlobalAveragePooling1D()(layers.Embedding(5, 2, name="embedding")(inputs["ids"]))
    state = layers.Multiply()([layers.Dense(2, "tanh")(inputs["a"]), embedded])
    outputs = [layers.SimpleRNN(2, return_sequences=True)(inputs["b"], initial_state=state), state]
    original = randomize(keras.Model(inputs, outputs))
    x = {"b": normal(3, 4, 2), "a": normal(3, 1), "ids": np.array([[0, 1], [2, 3], [4, 4]], "int32")}
    model, want = fastinfer.from_keras(original), taped_jacobians(original, x)
    assert_close(model.jacobian().predict(x), want)
    assert_close(model.jacobian(wrt="a").predict(x), [*want[:2], *want[2::2]])  # in forward mode
    seeds, want = taped_gradients(original, x)
    assert_close(model.gradient().predict([x, seeds]), want)
    assert_close(model.gradient().predict([x["a"], x["b"], x["ids"], *seeds]), want)
    with pytest.raises(InputError, match="another shape than that output"):
        model.gradient().predict([x, [seeds[0][:, :3], seeds[1]]])
    with pytest.raises(InputError, match="'ids' holds no floats"):
        model.jacobian(wrt="ids")


def test_a_layer_of_a_nested_or_a_traced_model(keras3):
    layers = keras3.layers
    conv, head = (
        layers.Conv1D(3, 2, activation="relu", name="conv"),
        keras3.Sequential([layers.Flatten(), layers.Dense(2)]),
    )

    class Traced(keras3.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.head = conv, head

        def call(self, x):
            return self.head(self.conv(x))

    x, traced = normal(2, 4, 2), Traced()
    nested = randomize(keras3.Sequential([keras3.Input((4, 2)), keras3.Sequential([conv]), head]))
    traced(x)
    [v], want = taped_gradients(head, conv(x).numpy())
    for original in (nested, traced):
        model = fastinfer.from_keras(original)
        model.predict(x)
        derived = model.gradient(wrt="conv")
        assert_close(derived.predict([x, v]), want)
        assert_close(pickle.loads(pickle.dumps(derived)).predict([x, v]), want)


def test_a_layer_that_returns_its_input_counts_only_its_own_readers(keras3):
    x = keras3.Input((2,))
    model = fastinfer.from_keras(keras3.Model(x, 2 * keras3.layers.Dropout(0.5, name="same")(x) + x))
    assert model.jacobian(wrt="same").predict(np.ones((1, 2)))[1].tolist() == [[[2, 0], [0, 2]]]


def test_a_stateful_model_shares_its_state(keras3):
    x = keras3.Input((2, 3), batch_size=2)
    original = randomize(keras3.Model(x, keras3.layers.GRU(2, stateful=True)(x)))
    model, x = fastinfer.from_keras(original), normal(2, 2, 3)
    original(x), model(x)
    assert_gradient_matches(model.gradient().predict, original, x)
    assert_close(model.predict(x), original(x).numpy())


def traced_model(keras, function):
    class Own(keras.layers.Layer):
        def call(self, x):
            return function(x)

    return side_by_side(keras, (4,), [Own(name="own")])


def test_traced_code_keeps_its_stop_gradient(keras, tmp_path):
    import tensorflow as tf

    original = traced_model(keras, lambda x: tf.nn.silu(x) * tf.stop_gradient(x) + tf.nn.relu(x))
    assert_gradient_matches(fastinfer.from_keras(original).gradient().predict, original, np.round(X))


@pytest.mark.parametrize("name", ["custom_gradient", "PreventGradient"])
def test_a_gradient_of_the_users_own_is_refused(keras2, name, tmp_path):
    import tensorflow as tf

    straight_through = tf.custom_gradient(lambda x: (tf.round(x), lambda dy: dy))
    functions = {
        "custom_gradient": straight_through,
        "PreventGradient": lambda x: tf.raw_ops.PreventGradient(input=x),
    }
    original = traced_model(keras2, functions[name])
    original.save(tmp_path / "saved")
    for model in (fastinfer.from_keras(original), fastinfer.load(tmp_path / "saved")):
        assert_close(model.predict(X), original(X).numpy())
        with pytest.raises(UnsupportedError, match=f"'own'.*no derivative for .*{name}"):
            model.jacobian()


@pytest.mark.slow
def test_a_numba_kernel_is_refused(keras3):
    @numba.njit
    def doubled(x, result):
        result[0] = 2 * x[0]

    original = traced_model(keras3, lambda x: x[:, :1])
    model = fastinfer.from_keras(
        original, custom_objects={"Own": lambda x: fastinfer.ops.kernel(doubled, x, shape=(1,))}
    )
    with pytest.raises(UnsupportedError, match=r"'own'.*no derivative for the kernel doubled"):
        model.gradient()


@pytest.mark.parametrize("wrt", ["absent", [], 0, ["x", None]])
def test_a_wrong_wrt(model, wrt):
    with pytest.raises(InputError, match="wrt"):
        model.jacobian(wrt)


def test_a_call_that_would_lose_a_gradient_is_refused(keras3, model):
    import tensorflow as tf

    x = tf.constant(X)
    with tf.GradientTape() as tape:
        model(x), model(tf.Variable(X, trainable=False))
        tape.watch(x)
        for watched in (x, [2 * x], tf.Variable(X), keras3.Variable(X)):
            with pytest.raises(UnsupportedError, match=r"model\.gradient"):
                model(watched)
        assert_close(model.predict(x), model.predict(X), 0)


def test_a_tensor_that_requires_a_gradient_is_refused(model):
    torch = pytest.importorskip("torch")
    x = torch.tensor(X, requires_grad=True)
    with pytest.raises(UnsupportedError, match=r"model\.gradient"):
        model(x)
    with torch.no_grad():
        assert_close(model(x).numpy(), model.predict(X), 0)
