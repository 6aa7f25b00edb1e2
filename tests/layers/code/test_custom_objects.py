import pickle

import numba
import numpy as np
import pytest
from reference import FORMATS, assert_close, assert_matches_keras, keras_result, normal, randomize, save

import fastinfer
from fastinfer import ops


def scaling_layer(keras):
    class Scaling(keras.layers.Layer):
        def __init__(self, power, **kwargs):
            super().__init__(**kwargs)
            self.power = power

        def build(self, shape):
            self.kernel = self.add_weight(name="kernel", shape=(shape[-1], 3))
            self.shift = self.add_weight(name="shift", shape=(3,), trainable=False)

        def call(self, x):
            return (x @ self.kernel + self.shift) ** self.power

        def get_config(self):
            return {**super().get_config(), "power": self.power}

    return Scaling


def scaling(x, config, weights):
    kernel, shift = weights
    return (x @ kernel + shift) ** config["power"]


def squash(x):
    return x / (1 + abs(x))


def test_layers_activations_and_lambda_layers(keras, tmp_path):
    layers, scaling_class = keras.layers, scaling_layer(keras)
    nested = keras.Sequential(
        [keras.Input((3,)), scaling_class(3), layers.BatchNormalization(), layers.Dense(2, squash)]
    )
    opaque = layers.Lambda(lambda x: x if x.shape else -x, name="opaque")
    model = randomize(keras.Sequential([keras.Input((4,)), scaling_class(2), nested, opaque]))
    x, given = normal(5, 4), {"Scaling": scaling, "squash": squash, "opaque": abs, "unused": object()}
    for file_format in FORMATS:
        ours = fastinfer.load(save(model, tmp_path, file_format), custom_objects=given)
        for each in (ours, pickle.loads(pickle.dumps(ours))):
            assert_close(each.predict(x), abs(keras_result(model, x)))
        assert len(ours._kernels()) == 3  # each function has fused with its product
    assert_close(ours.get_weights(), model.get_weights(), 0)


def test_the_error_has_an_example_that_runs_once_it_is_filled_in(keras3, tmp_path):
    model = randomize(keras3.Sequential([keras3.Input((4,)), scaling_layer(keras3)(1)]))
    path = save(model, tmp_path, "keras")
    with pytest.raises(fastinfer.UnsupportedError, match=r"shapes \[\(4, 3\), \(3,\)\]") as raised:
        fastinfer.load(path)
    example = str(raised.value).partition("your own:\n")[2].replace("...", "x @ weights[0] + weights[1]")
    exec(
        "if True:\n" + example.replace("fastinfer.load", "ours = fastinfer.load"),
        names := {"fastinfer": fastinfer, "path": path},
    )
    assert_close(names["ours"].predict(normal(2, 4)), keras_result(model, normal(2, 4)))


@pytest.fixture(scope="module")
def replaced(tmp_path_factory):
    """Loads a model of one Lambda layer, on [batch, 3, 4], with this function in its place."""
    keras = pytest.importorskip("keras")
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Lambda(lambda x: x, name="f")])
    path = save(model, tmp_path_factory.mktemp("lambda"), "keras")
    return lambda function, **options: fastinfer.load(path, custom_objects={"f": function}, **options)


def everything(x, ops):
    y, positive = x[:, ::-1], x * x + 1
    results = [
        getattr(ops, name)(x)
        for name in (
            "abs",
            "cos",
            "erf",
            "exp",
            "floor",
            "relu",
            "sigmoid",
            "sin",
            "softplus",
            "tanh",
            "softmax",
        )
    ]
    results += [getattr(ops, name)(positive) for name in ("log", "log1p", "sqrt")]
    results += [getattr(ops, name)(x, axis=1, keepdims=True) for name in ("max", "mean", "min", "sum")]
    results += [
        ops.cast(ops.argmax(x, -1), "float32"),
        ops.clip(x, -1, 0.5),
        ops.maximum(x, y),
        ops.minimum(0.0, x),
    ]
    results += [
        ops.where((x > 0) & ~(y <= 0) | (x >= 1), x, 2.0),
        ops.cumsum(x, 1),
        ops.take(x, np.array([2, 0]), 2),
    ]
    results += [ops.concatenate([x, y], 1), ops.stack([x, y], 2), ops.pad(x, [(0, 0), (1, 0), (0, 2)])]
    results += [
        ops.matmul(x, ops.transpose(y, (0, 2, 1))),
        ops.einsum("abc,abd->acd", x, y),
        ops.squeeze(ops.expand_dims(x, 1), 1),
    ]
    results += [
        2 - x,
        2 / positive,
        2**x,
        x // 0.5,
        x % 0.5,
        -x,
        np.arange(4, dtype="float32") * x,
        x / x.shape[1],
        x / ops.sqrt(ops.cast(x.shape[1], np.float32)) * ops.log(2.0),
        x * np.linspace(0, 1, 4),
        ops.cast(ops.cast(3 * x, np.dtype("int32")), "float32"),
        ops.cast(True & (x > 0), "float32"),
    ]
    return ops.concatenate([ops.reshape(each, (x.shape[0], -1)) for each in results], 1)


def test_every_operation_means_what_it_does_in_keras(replaced, keras3):
    import tensorflow as tf

    x = normal(2, 3, 4)
    assert_close(
        replaced(lambda x: everything(x, ops)).predict(x), everything(tf.constant(x), keras3.ops).numpy()
    )


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: np.tanh(x), "its function failed"),
        (lambda x: x if x > 0 else -x, "ops.where"),
        (lambda x: None, "must return tensors"),
        (lambda x: ops.abs(x)[:, True], "cannot index"),
        (dict, "a class of layers or a function"),
        (lambda x: ops.kernel(len, x, shape=(1,)), "numba.njit"),
    ],
)
def test_functions_that_cannot_be_traced(replaced, function, words):
    with pytest.raises(fastinfer.UnsupportedError, match=words):
        replaced(function)


def test_a_mask_is_never_lost_silently(keras2, tmp_path):
    class Halving(keras2.layers.Layer):
        def compute_mask(self, x, mask):
            return mask

        def call(self, x):
            return x / 2

    layers = keras2.layers
    model = keras2.Sequential(
        [keras2.Input((4,)), layers.Embedding(5, 3, mask_zero=True), Halving(), layers.GRU(2)]
    )
    with pytest.raises(fastinfer.UnsupportedError, match="must take `mask`"):
        fastinfer.load(save(model, tmp_path, "h5"), custom_objects={"Halving": lambda x: x / 2})
    given = {"Halving": lambda x, mask: ops.with_mask(x / 2, mask)}
    assert_matches_keras(model, np.float32([[1, 2, 0, 0]]), formats=["h5"], custom_objects=given)


def test_arguments_numpy_numbers_and_integer_weights_keep_their_values(keras3, tmp_path):
    class Offset(keras3.layers.Layer):
        def build(self, shape):
            self.offset = self.add_weight(
                shape=(), initializer=keras3.initializers.Constant(2**24 + 1), dtype="int32"
            )

        def call(self, x):
            return keras3.ops.cast(x, "int32") + self.offset

    def scale(x, factor=1.0):
        return x * factor

    layers = [keras3.layers.Lambda(scale, arguments={"factor": 5.0}), Offset()]
    path = save(keras3.Sequential([keras3.Input((1,)), *layers]), tmp_path, "keras")
    given = {
        "scale": scale,
        "Offset": lambda x, weights: ops.cast((x > 0) * np.sqrt(0.25) * 2 * x, "int32") + weights[0],
    }
    assert_close(fastinfer.load(path, custom_objects=given).predict([[2]]), np.int32([[2**24 + 11]]))


def test_the_bounds_of_clip_are_not_cut_to_integers(replaced):
    model = replaced(lambda x: ops.clip(ops.cast(x, "int32"), x_min=0.5, x_max=2.5))
    assert_close(model.predict([[[0, 1, 2, 3]]]), np.float32([[[0.5, 1, 2, 2.5]]]))


def test_the_arguments_of_a_call_reach_the_function(keras):
    def shifted(x, mask, shift=1.0):
        return x * mask + (0.0 if shift is None else shift)

    class Shifted(keras.layers.Layer):
        def call(self, x, mask, shift=1.0):
            return shifted(x, mask, shift)

    a, b = keras.Input((4,)), keras.Input((4,))
    model, given = keras.Model([a, b], Shifted()(a, b, shift=None)), [normal(2, 4), normal(2, 4, seed=1)]
    assert_matches_keras(model, given, formats=["keras"], custom_objects={"Shifted": shifted})


def test_a_cell_cannot_be_replaced(keras3):
    model = keras3.Sequential([keras3.Input((2, 3)), keras3.layers.RNN(keras3.layers.GRUCell(2))])
    with pytest.raises(fastinfer.UnsupportedError, match="cannot replace a recurrent cell"):
        fastinfer.from_keras(model, custom_objects={"GRUCell": lambda x, states, weights: (x, states)})


def test_numba_kernels(replaced):
    @numba.njit
    def running_maximum(x, result):
        for t in range(len(x)):
            for i in range(x.shape[1]):
                result[t, i] = max(x[t, i], result[t - 1, i]) if t else x[t, i]

    @numba.njit
    def count_above(x, levels, result):
        for value in x.flat:
            for i in range(len(levels)):
                result[i] += value > levels[i]

    @numba.njit
    def allocating(x, result):
        result[:] = np.sort(x[0]).sum()

    x = normal(5, 3, 4)
    assert_close((model := replaced(running_maximum)).predict(x), np.maximum.accumulate(x, 1))
    with pytest.raises(fastinfer.UnsupportedError, match="kernel sees all steps"):
        model.stream()
    counted = replaced(lambda x: 2 * ops.kernel(count_above, x + 1, x[:, 0], shape=(4,), dtype="int32"))
    assert_close(counted.predict(x), 2 * ((x + 1).reshape(5, -1, 1) > x[:, :1]).sum(1, dtype="int32"))
    with pytest.raises(fastinfer.UnsupportedError, match="allocating did not compile"):
        replaced(allocating)
    with pytest.raises(fastinfer.UnsupportedError, match="option locals"):
        replaced(numba.njit(locals={"i": numba.uint8})(running_maximum.py_func))


def test_a_kernel_that_points_into_this_process_is_not_exported(replaced, tmp_path):
    strided = np.arange(8.0)[::2]

    @numba.njit
    def look_up(x, result):
        result[:] = strided[int(x[0, 0])]

    model = replaced(look_up)
    assert (model.predict(np.ones((1, 3, 4))) == 2).all()
    with pytest.raises(fastinfer.UnsupportedError, match="global array"):
        model.export(tmp_path)


@pytest.mark.parametrize(("name", "value"), [("DISABLE_JIT", 1), ("BOUNDSCHECK", 1), ("OPT", 0)])
def test_a_setting_that_stops_numba_is_named(replaced, name, value, monkeypatch):
    kernel = numba.njit(lambda x, result: None)
    monkeypatch.setattr(numba.config, name, value)
    with pytest.raises(fastinfer.UnsupportedError, match=f"unset NUMBA_{name}"):
        replaced(kernel)
