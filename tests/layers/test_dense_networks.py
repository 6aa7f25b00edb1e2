"""Dense layers and activations, and the ways in which models wire layers together."""

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, normal, predictor, randomize, save
from side_by_side import side_by_side

from fastinfer.errors import InputError

SIZES = (1, 5, 15, 16, 17, 63, 1000)  # around the widths of vectors and tiles


@pytest.mark.parametrize("width", SIZES)
def test_widths_and_batch_sizes(keras, width):
    dense = keras.layers.Dense
    x = keras.Input((width,))
    hidden = dense(width, "relu")(dense(17, "tanh")(x))
    model = keras.Model(x, [dense(width, "sigmoid")(hidden), dense(3, use_bias=False)(hidden)])
    assert_matches_keras(model, *(normal(batch, width) for batch in SIZES))


def test_dense_acts_on_the_last_axis_of_any_rank(keras):
    model = side_by_side(keras, (None, 2, 5), [keras.layers.Dense(7, "softmax")])
    assert_matches_keras(model, normal(3, 4, 2, 5), normal(1, 9, 2, 5))


def test_every_activation(keras):
    helpers = {"deserialize", "get", "serialize", "threshold"}  # the last needs arguments, so has no name
    names = [name for name in dir(keras.activations) if name[0] != "_" and name not in helpers]
    assert len(names) >= 14
    layers = [keras.layers.Activation(name) for name in (*names, "leaky_relu")]
    model = side_by_side(keras, (10,), layers)
    edges = np.array([[0, 0.5, -0.5, 1, -1, 2.5, -2.5, 3, -3, 6]], "float32")
    assert_matches_keras(model, normal(20, 10) * 3, edges, normal(5, 10) * 20, normal(5, 10) * 1e-3)


def test_activation_layers(keras):
    layers = keras.layers
    variants = [
        layers.ReLU(),
        layers.ReLU(max_value=1.5),
        layers.ReLU(negative_slope=0.2, threshold=0.3),
        layers.ReLU(max_value=0.9, negative_slope=0.1, threshold=0.5),
        layers.ReLU(threshold=0.5),
        layers.LeakyReLU(),
        layers.LeakyReLU(0.05),
        layers.ELU(0.7),
        layers.PReLU(),
        layers.PReLU(shared_axes=[1]),
        layers.Softmax(),
        layers.Softmax(1),
        layers.Softmax([1, 2]),
        *([layers.ThresholdedReLU(0.4)] if hasattr(layers, "ThresholdedReLU") else []),
    ]
    assert_matches_keras(side_by_side(keras, (4, 5), variants), normal(3, 4, 5) * 2)


def test_a_layer_as_the_activation(keras):
    model = side_by_side(keras, (4,), [keras.layers.Dense(5, keras.layers.LeakyReLU(0.1))])
    assert_matches_keras(model, normal(3, 4))


def test_softmax_with_masks(keras):
    x, mask = keras.Input((4, 4)), keras.Input((4, 4), dtype="bool")
    softmax = keras.layers.Softmax
    model = keras.Model([x, mask], [softmax()(x, mask=mask), softmax(1)(x, mask=mask)])
    valid = normal(3, 4, 4, seed=1) > 0
    valid[0, 0] = False
    assert_matches_keras(model, [normal(3, 4, 4), valid])


def test_reshaping_layers(keras):
    layers = keras.layers
    variants = [
        layers.Flatten(),
        layers.Flatten(data_format="channels_first"),
        layers.Reshape((-1, 2)),
        layers.Permute((3, 1, 2)),
        lambda x: layers.RepeatVector(3)(layers.Flatten()(x)),
    ]
    assert_matches_keras(side_by_side(keras, (None, 3, 4), variants), normal(2, 5, 3, 4), normal(1, 2, 3, 4))


def test_nested_and_shared_models(keras):
    layers = keras.layers
    frozen = layers.Dense(6, trainable=False)
    tower = keras.Sequential(
        [keras.Input((6,)), frozen, layers.BatchNormalization(), layers.Dense(6, "tanh")]
    )
    x = keras.Input((6,))
    pair = keras.Model(x, [tower(x), layers.Dense(6)(x)])
    a, b, shared = keras.Input((6,)), keras.Input((6,)), layers.Dense(2)
    (first, second), (third, _) = pair(a), pair(b)
    model = keras.Model([a, b], [shared(layers.Add()([first, third])), shared(second)])
    assert_matches_keras(model, [normal(3, 6), normal(3, 6, seed=1)])


def test_dict_inputs_and_outputs(keras):
    def inputs():
        return {"wide": keras.Input((5,), name="wide"), "deep": keras.Input((3,), name="deep")}

    x, outer = inputs(), inputs()
    inner = keras.Model(x, keras.layers.Dense(4)(keras.layers.Concatenate()([x["wide"], x["deep"]])))
    model = keras.Model(outer, {"z": inner(outer), "a": keras.layers.Dense(2)(outer["deep"])})
    assert_matches_keras(model, {"wide": normal(3, 5), "deep": normal(3, 3)}, formats=["keras"])


def test_a_nested_model_adjusts_a_last_axis_of_size_one(keras):
    x, column = keras.Input(()), keras.Input((1,))
    model = keras.Model(x, keras.Model(column, keras.layers.Dense(3)(column))(x))
    assert_matches_keras(model, normal(4))


def test_outputs_by_name(keras, tmp_path):
    x = keras.Input((4,))
    first = keras.layers.Dense(5, "relu", name="first")(x)
    inner = keras.layers.Dense(3, name="inner")
    twice = keras.layers.Dense(2, name="twice")
    hidden = keras.Sequential([inner, keras.layers.Dense(2)])(first)
    model = randomize(keras.Model(x, twice(twice(hidden))))
    path, given = save(model, tmp_path, "keras"), normal(3, 4)
    expected = keras_result(keras.Model(x, [inner(first), first]), given)
    assert_close(predictor(path, outputs=["inner", "first"])(given), expected)
    for name, problem in (("absent", "no layer has"), ("twice", "2 calls")):
        with pytest.raises(InputError, match=problem):
            predictor(path, outputs=[name])


@pytest.mark.parametrize(("use_bias", "trainable"), [(True, True), (False, True), (True, False)])
def test_lora(keras3, use_bias, trainable):
    layer = keras3.layers.Dense(5, use_bias=use_bias, lora_rank=2, lora_alpha=3)
    model = side_by_side(keras3, (4,), [layer])
    if not trainable:
        layer.trainable = False
    assert_matches_keras(model, normal(3, 4))


def test_ternary_dense(keras3):
    layers = [keras3.layers.TernaryDense(5, activation="tanh"), keras3.layers.TernaryDense(4, threshold=0.3)]
    assert_matches_keras(side_by_side(keras3, (8,), layers), normal(3, 8))


def test_spectral_normalization(keras, monkeypatch):
    # tf-keras takes this one class from `tf.keras`, which here is Keras 3.
    monkeypatch.setattr("tensorflow.keras.layers.InputSpec", keras.layers.InputSpec)
    wrapped = [keras.layers.Dense(5, "tanh"), keras.layers.Conv1D(3, 2)]
    layers = [keras.layers.SpectralNormalization(layer) for layer in wrapped]
    assert_matches_keras(side_by_side(keras, (6, 4), layers), normal(3, 6, 4))


def test_pipeline(keras3):
    layers = keras3.layers
    steps = layers.Pipeline([layers.Rescaling(0.5, 1), layers.Dropout(0.5), layers.Dense(3)])
    assert_matches_keras(side_by_side(keras3, (4,), [steps]), normal(3, 4), formats=["keras"])


def test_float64_is_computed_in_float64(keras):
    layers = keras.layers
    x = keras.Input((7,), dtype="float64")
    hidden = layers.BatchNormalization(dtype="float64")(layers.Dense(9, "tanh", dtype="float64")(x))
    model = keras.Model(x, layers.Dense(3, "softmax", dtype="float64")(hidden))
    assert_matches_keras(model, normal(5, 7).astype("float64"), tolerance=1e-12)


@pytest.mark.parametrize("policy", ["float16", "mixed_float16"])
def test_half_precision_results_have_the_dtype_of_keras(keras, policy):
    x = keras.Input((7,))
    hidden = keras.layers.Dense(9, "tanh", dtype=policy)(x)
    model = keras.Model(x, [hidden, hidden * 2, keras.layers.Dense(3)(hidden)])
    assert_matches_keras(model, normal(5, 7), tolerance=3e-3)  # Keras itself rounds to 11 bits at each step


def test_integer_inputs_keep_their_dtype_until_a_layer_computes(keras):
    layers = [keras.layers.Flatten(), keras.layers.Dense(3), keras.layers.Rescaling(1 / 255)]
    model = side_by_side(keras, (2, 4), layers, dtype="uint8")
    assert_matches_keras(model, np.arange(0, 240, 10, dtype="uint8").reshape(3, 2, 4))


def test_a_layer_whose_dtype_is_of_integers(keras):
    """Keras 3 casts floats to it, and Keras 2 does not."""
    kinds = (keras.layers.Flatten, keras.layers.ReLU, keras.layers.GlobalMaxPool1D)
    layers = [*(kind(dtype="int32") for kind in kinds), keras.layers.Activation("tanh", dtype="int32")]
    assert_matches_keras(side_by_side(keras, (4, 3), layers), 3 * normal(2, 4, 3), formats=["keras"])


def test_relu_as_a_function_clips_at_zero_and_drops_the_mask(keras3):
    ids, relu = keras3.Input((4,), dtype="int32"), keras3.activations.relu
    x = keras3.layers.Embedding(5, 6, mask_zero=True, embeddings_initializer="he_normal")(ids)
    outputs = [relu(x, 0.0, 0.5, -1.0), relu(x, 0.1, 0.5, -0.2), relu(x, 0.1, -0.5)]
    outputs.append(keras3.layers.GlobalAveragePooling1D()(relu(x)))
    assert_matches_keras(keras3.Model(ids, outputs), np.int32([[1, 2, 0, 0], [3, 4, 1, 0]]))
