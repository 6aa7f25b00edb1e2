"""Operation nodes, in each of their three spellings."""

import numpy as np
import pytest
from operation_models import MATRIX, Inputs, as_kernel_layers
from reference import assert_matches_keras, normal, predictor, save

from fastinfer.errors import InputError, ModelFileError, UnsupportedError

SAME_IN_BOTH = {
    "operators": lambda o, t: [t.x + t.y, 1 - t.x, t.x * 2, 3 / t.y, -t.x, abs(t.x), t.x**2, abs(t.x) ** t.y],
    "whole_division": lambda o, t: [t.x // 0.37, t.x % 0.37, (t.i - 3) // 2, (t.i - 3) % 4, t.i**3, t.i / 4],
    "comparisons": lambda o, t: [
        t.x < t.y,
        t.x <= 0,
        t.i > 2,
        t.i >= 2,
        o.equal(t.i, 2),
        o.not_equal(t.i, 1),
    ],
    "logic": lambda o, t: [(t.x > 0) & (t.y > 0), (t.x > 0) | (t.y > 0), (t.x > 0) ^ (t.y > 0), ~(t.x > 0)],
    "extremes": lambda o, t: [o.maximum(t.x, t.y), o.minimum(t.x, 0.25), o.maximum(t.i, 2)],
    "constants": lambda o, t: [t.v * MATRIX[:, 0], t.x + MATRIX[:, 1], o.add(t.v, MATRIX[:1, :1])],
    "functions": lambda o, t: [
        f(t.x) for f in (o.exp, o.sin, o.cos, o.tanh, o.square, o.sign, o.floor, o.round)
    ],
    "where": lambda o, t: [o.where(t.x > 0, t.x, t.y), o.where(t.x > 0, 1.0, -1.0), o.where(t.i > 2, t.i, 0)],
    "casts": lambda o, t: [o.cast(t.x * 3, "int32"), o.cast(t.i, "float64"), o.cast(t.i, "bool")],
    "slices": lambda o, t: [t.x[:, 1:], t.x[:, -1], t.x[..., ::2], t.x[:, ::-1, 4:1:-2], t.v[:, None, :-2]],
    "reshaping": lambda o, t: [o.reshape(t.v, (-1, 2, 3)), o.squeeze(o.expand_dims(t.x, 2), 2)],
    "transposing": lambda o, t: [o.transpose(t.x, (0, 2, 1)), o.transpose(t.v), o.roll(t.x, 2, 1)],
    "stacking": lambda o, t: [o.stack([t.x, t.y], -1), *o.unstack(t.v, axis=1), *o.split(t.x, 3, axis=-1)],
    "tiling": lambda o, t: [o.tile(t.x, (1, 2, 3))],
    "repeating": lambda o, t: [o.repeat(t.x, 2, axis=1)],
    "padding": lambda o, t: [
        o.pad(t.x, [[0, 0], [1, 2], [0, 1]], constant_values=0.5),
        o.pad(t.x, [[0, 0], [2, 1], [0, 3]], mode="reflect"),
        o.pad(t.x, [[0, 0], [1, 3], [2, 0]], mode="symmetric"),
    ],
    "products": lambda o, t: [
        o.matmul(t.x, MATRIX),
        o.matmul(t.x, o.transpose(t.y, (0, 2, 1))),
        o.tensordot(t.x, MATRIX, 1),
    ],
    "positions": lambda o, t: [o.argmax(t.x, axis=-1), o.argmin(t.x, axis=1), o.argmax(t.v), o.argsort(t.v)],
    "running": lambda o, t: [o.cumsum(t.x, axis=1), o.cumsum(t.i, axis=-1), o.sort(t.x, axis=1)],
    "filling": lambda o, t: [o.zeros_like(t.x), o.ones_like(t.i), o.one_hot(t.i, 5), o.stop_gradient(t.x)],
}

EINSUM = {"einsum": lambda o, t: [o.einsum("bic,bjc->bij", t.x, t.y), o.einsum("...c,cd->...d", t.x, MATRIX)]}

KERAS_OPS = {
    "promotion": lambda o, t: [
        t.i + 0.5,
        t.i * t.v[:, :4],
        (t.i > 2) + 1,
        (t.i > 2) * t.v[:, :4],
        o.cast(t.i, "uint8") - o.cast(t.i * 2, "int8"),
        o.cast(t.i, "int64") / 3,
        o.cast(t.v, "float64") * t.v,
        t.v * np.arange(6.0),
        o.sqrt(t.i),
        o.floor(t.i),
        o.concatenate([t.i, t.v], 1),
    ],
    "rare_functions": lambda o, t: [
        *(f(t.x) for f in (o.arcsinh, o.arctan, o.sinh, o.cosh, o.erf, o.expm1, o.exp2, o.ceil, o.trunc)),
        *(f(o.tanh(t.x) * 0.9) for f in (o.arcsin, o.arccos, o.arctanh, o.log1p, o.tan)),
        *(f(abs(t.x) + 1.1) for f in (o.arccosh, o.log, o.log2, o.log10, o.rsqrt, o.reciprocal)),
        *(f(t.x, t.y) for f in (o.arctan2, o.logaddexp)),
        o.round(t.x, 1),
    ],
    "special_values": lambda o, t: [
        *(f((t.i - 1) / o.floor_divide(t.i, 3)) for f in (o.isnan, o.isinf, o.isfinite, o.nan_to_num)),
        o.divide_no_nan(t.v[:, :4], t.i),
    ],
    "whole_quotients": lambda o, t: [o.cast(t.i - 3, "float32") // y for y in (0.1, -0.1, 0, np.inf)],
    "implicit_einsum": lambda o, t: [o.einsum("bjc,bic", t.x, t.y)],
    "bits": lambda o, t: [
        o.bitwise_and(t.i, 3),
        o.bitwise_or(t.i, 4),
        o.bitwise_xor(t.i, 5),
        o.bitwise_not(t.i),
    ],
    "reductions": lambda o, t: [
        *(f(t.x, axis=1) for f in (o.sum, o.mean, o.max, o.min, o.prod, o.std, o.var, o.logsumexp, o.amax)),
        *(f(t.i, axis=-1, keepdims=True) for f in (o.sum, o.mean, o.max, o.any, o.all)),
        o.sum(t.x > 0, axis=(1, 2)),
        t.x - o.mean(t.x),
        o.count_nonzero(t.i, axis=1),
        *o.moments(t.x, axes=[1]),
    ],
    "norms": lambda o, t: [
        o.norm(t.x, axis=-1),
        o.norm(t.v, 1, 1),
        o.normalize(t.x),
        o.normalize(t.v, order=1),
    ],
    "activations": lambda o, t: [
        *(
            f(t.x)
            for f in (o.relu, o.relu6, o.sigmoid, o.silu, o.selu, o.softplus, o.softsign, o.log_sigmoid)
        ),
        *(f(t.x) for f in (o.hard_sigmoid, o.hard_silu, o.hard_tanh, o.tanh_shrink, o.sparse_plus, o.glu)),
        *(f(t.x, 0.4) for f in (o.leaky_relu, o.elu, o.celu, o.soft_shrink, o.hard_shrink, o.squareplus)),
        *(f(t.x, 1) for f in (o.softmax, o.log_softmax)),
        o.sparsemax(t.v),
        o.gelu(t.x),
        o.gelu(t.x, approximate=False),
        o.threshold(t.x, 0.2, -3.0),
    ],
    "layout": lambda o, t: [
        o.swapaxes(t.x, 1, 2),
        o.moveaxis(t.x, 1, -1),
        o.flip(t.x, 1),
        o.hstack([t.x, t.y]),
        o.ravel(t.x),
        o.full_like(t.x, 3),
        o.clip(t.x, -0.5, 0.7),
        o.repeat(t.i, [1, 0, 2, 3], axis=1),
        o.tril(t.x, 1),
        o.triu(t.x),
        o.dot(t.x, MATRIX),
        *o.split(t.x, [1, 4], axis=2),
    ],
    "gathering": lambda o, t: [
        o.take(t.x, [5, 0, 0], axis=2),
        o.take(t.x, -1, axis=1),
        o.take(MATRIX, t.i - 3, axis=0),
        o.take_along_axis(t.v, t.i, axis=1),
        o.one_hot(t.i, 7, axis=1, dtype="int32"),
        *o.top_k(t.x, 3),
    ],
}


def _split_heads(tf, x):
    batch, steps = tf.shape(x)[0], tf.shape(x)[1]
    heads = tf.transpose(tf.reshape(x, (batch, steps, 2, 3)), [0, 2, 1, 3])
    scores = tf.matmul(heads, heads, transpose_b=True) / tf.sqrt(tf.cast(tf.shape(heads)[-1], "float32"))
    return tf.reshape(tf.matmul(tf.nn.softmax(scores), heads), (batch, -1, 6))


TENSORFLOW_FUNCTIONS = {
    "tf_reductions": lambda o, t: [
        *(f(t.x, axis=1) for f in (o.reduce_sum, o.reduce_mean, o.reduce_max, o.reduce_min, o.reduce_prod)),
        *(f(t.x, [1, 2], True) for f in (o.math.reduce_std, o.math.reduce_variance, o.reduce_logsumexp)),
        *(f(t.i > 1, axis=1) for f in (o.reduce_any, o.reduce_all, o.math.count_nonzero)),
        o.reduce_mean(t.i - 4, axis=1),
        o.norm(t.x, axis=-1),
        o.math.l2_normalize(t.x, axis=-1),
        o.cumsum(t.x, 1, exclusive=True, reverse=True),
    ],
    "tf_elementwise": lambda o, t: [
        *(f(t.x) for f in (o.nn.relu, o.nn.relu6, o.nn.elu, o.nn.selu, o.nn.silu, o.nn.softplus)),
        *(f(t.x) for f in (o.sigmoid, o.nn.softmax, o.nn.log_softmax, o.identity, o.asinh, o.math.erf)),
        o.nn.leaky_relu(t.x, alpha=0.1),
        o.nn.relu6(t.i * 3 - 4),
        o.nn.bias_add(t.x, MATRIX[:, 0]),
        o.clip_by_value(t.x, -0.5, 0.7),
        o.math.squared_difference(t.x, t.y),
        o.add_n([t.x, t.y, t.x]),
    ],
    "tf_gelu": lambda o, t: [o.nn.gelu(t.x), o.nn.gelu(t.x, approximate=True)],
    "tf_layout": lambda o, t: [
        o.concat([t.x, t.y], axis=1),
        o.reverse(t.x, [1]),
        o.slice(t.x, [0, 1, 2], [-1, 2, -1]),
        o.linalg.matrix_transpose(t.x),
        o.linalg.band_part(t.x, 1, 2),
        o.ensure_shape(t.x, [None, None, 6]),
        *o.split(t.x, [1, -1, 2], axis=2),
    ],
    "tf_gathering": lambda o, t: [
        o.gather(t.x, [5, 0, 0], axis=2),
        o.gather(MATRIX, t.i),
        o.gather(t.v, t.i, batch_dims=1),
        o.gather(t.x, t.i, axis=2, batch_dims=1),
        o.one_hot(t.i, 7, on_value=2.0, off_value=-1.0, axis=1),
        o.argmax(t.x, -1, output_type=o.int32),
        *o.math.top_k(t.x, 3),
    ],
    "run_time_shapes": lambda o, t: [
        _split_heads(o, t.x),
        o.reshape(t.x, [-1, o.shape(t.x)[1] * 2, 3]),
        o.reshape(t.x, o.concat([o.shape(t.x)[:1], [o.reduce_prod(o.shape(t.x)[1:])]], 0)),
        t.x[:, : o.shape(t.x)[1] // 2],
        o.tile(t.v[:, None], o.stack([1, o.shape(t.x)[1], 1])),
        o.broadcast_to(t.v[:, None], o.shape(t.x)),
        o.pad(t.x, [[0, 0], [0, -o.shape(t.x)[1] % 4], [0, 0]]),
        t.x + o.cast(o.range(o.shape(t.x)[1]), "float32")[:, None],
        t.x / o.cast(o.shape(t.x)[1], "float32"),
        o.fill(o.shape(t.x)[:2], 2.5),
        o.zeros(o.shape(t.v)),
    ],
}


def groups(rows):
    """Several rows share a model, because each model costs a compilation."""
    names = list(rows)
    chunks = [names[i : i + 5] for i in range(0, len(names), 5)]
    return pytest.mark.parametrize(
        "rows", [[rows[name] for name in each] for each in chunks], ids=map("+".join, chunks)
    )


def assert_rows_match(keras, library, rows, formats):
    inputs = Inputs(keras)
    model = inputs.model([y for row in rows for y in row(library, inputs)])
    assert_matches_keras(model, *inputs.samples(), formats=formats)


@pytest.fixture
def tf(keras2):
    return pytest.importorskip("tensorflow")


@groups(SAME_IN_BOTH | EINSUM | KERAS_OPS)
def test_keras_ops(keras3, rows):
    assert_rows_match(keras3, keras3.ops, rows, ["keras"])


def test_keras_ops_in_hdf5_are_told_from_layers_of_the_same_name(keras3):
    def row(o, t):
        return [keras3.layers.Add()([t.x, t.y]) * t.x, o.softmax(t.x - t.y), o.concatenate([t.x, t.y], 1)]

    assert_rows_match(keras3, keras3.ops, [row], ["h5"])


@groups(SAME_IN_BOTH | TENSORFLOW_FUNCTIONS)
def test_tensorflow_functions(keras2, tf, rows):
    assert_rows_match(keras2, tf, rows, ["h5"])


# TensorFlow builds these from kernels that are refused, or from constants that only its optimiser finds.
NO_KERNEL_ROWS = ("tf_gelu", "repeating")
KERNEL_ROWS = {
    name: row
    for name, row in (SAME_IN_BOTH | EINSUM | TENSORFLOW_FUNCTIONS).items()
    if name not in NO_KERNEL_ROWS
}


@groups(KERNEL_ROWS)
def test_tensorflow_kernels(keras2, tf, rows):
    wrapped = [lambda _, t, row=row: as_kernel_layers(row, t) for row in rows]
    assert_rows_match(keras2, tf, wrapped, ["h5"])


def test_tensorflow_functions_that_go_by_rows(keras2, tf):
    def row(o, t):
        square = t.v[:, :3]  # so that NumPy's way to broadcast would run, and be wrong
        return [o.compat.v1.where(t.v[:, 0] > 0, square, -square), o.gather(t.x, t.i, batch_dims=-1)]

    assert_rows_match(keras2, tf, [row], ["h5"])


def test_operations_that_return_their_operand_keep_its_mask(keras):
    ids = keras.Input((5,), dtype="int32")
    x = keras.layers.Embedding(4, 3, mask_zero=True)(ids)
    if hasattr(keras, "ops"):
        k = keras.ops
        results = [k.cast(x, "float32"), k.swapaxes(x, 1, -2), k.moveaxis(x, 2, -1), k.mean(x, ())]
        results += [k.transpose(x, (0, 1, 2)), k.sum(x, ())]
    else:
        tf = pytest.importorskip("tensorflow")
        results = [tf.cast(x, "float32"), tf.add_n([x]), tf.add_n([x, x]), tf.reduce_mean(x, ())]
    model = keras.Model(ids, [keras.layers.GlobalAveragePooling1D()(y) for y in (*results, x * 1.0)])
    assert_matches_keras(model, np.array([[1, 2, 3, 0, 0]], "int32"), formats=["keras"])


@pytest.mark.parametrize("index", [6, -7])
def test_an_index_out_of_range_is_an_input_error(keras3, tmp_path, index):
    inputs = Inputs(keras3)
    model = inputs.model(keras3.ops.take_along_axis(inputs.v, inputs.i, axis=1))
    given = inputs.samples()[0]
    given[1][2, 1] = index
    with pytest.raises(InputError, match="out of range"):
        predictor(save(model, tmp_path, "keras"))(given)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (lambda tf, t: tf.reshape(t.v, t.i[0, :2]), "depends on the values"),
        (lambda tf, t: t.x[:, : tf.cast(tf.cast(tf.shape(t.x)[1], "float32") * 0.7, "int32")], "depends on"),
        (lambda tf, t: tf.where(t.v > 0), "depends on values"),
        (lambda tf, t: tf.matmul(t.v, MATRIX, a_is_sparse=True), "a_is_sparse"),
        (lambda tf, t: tf.linalg.svd(t.square, compute_uv=False), r"tf\.linalg\.svd .* decomposition"),
        (lambda tf, t: tf.boolean_mask(t.v, t.v[:, 0] > 0), "depends on values"),
        (lambda tf, t: tf.linalg.inv(tf.matmul(t.x, t.x, transpose_b=True)), "fixed size up to 16"),
        (lambda tf, t: tf.math.log(tf.complex(t.v, t.v)), "log is not implemented for complex"),
        (lambda tf, t: tf.image.resize(t.features, (3, 3), preserve_aspect_ratio=True), "size is open"),
    ],
)
def test_refused_uses(keras2, tf, tmp_path, row, reason):
    inputs = Inputs(keras2)
    path = save(inputs.model(row(tf, inputs)), tmp_path, "h5")
    with pytest.raises(UnsupportedError, match=reason):
        predictor(path)


@pytest.mark.parametrize("row", [lambda tf, t: t.i == 2, EINSUM["einsum"]], ids=["==", "einsum"])
def test_operands_that_keras_2_does_not_save_are_reported(keras2, tf, tmp_path, row):
    inputs = Inputs(keras2)
    path = save(inputs.model(row(tf, inputs)), tmp_path, "h5")
    with pytest.raises(ModelFileError, match="operands out of the file"):
        predictor(path)


def test_operations_that_only_feed_a_loss_are_left_out(keras2, tf):
    x = keras2.Input((4,))
    y = keras2.layers.Dense(3)(x)
    model = keras2.Model(x, y)
    model.add_loss(tf.reduce_mean(tf.math.zeta(y, y)))
    model.add_metric(tf.reduce_sum(y), name="total")
    assert_matches_keras(model, normal(2, 4), formats=["h5"])
