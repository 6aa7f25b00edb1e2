import numpy as np
import pytest
from reference import assert_matches_keras, normal, predictor, save

from fastinfer.errors import InputError

IDS = np.array([[1, 6, 0, 0], [0, 3, 0, 2], [5, 4, 3, 2]])


def embedder(keras, dtype, shape=(None,)):
    inputs = keras.Input(shape, dtype=dtype)
    return keras.Model(inputs, keras.layers.Embedding(7, 3)(inputs))


@pytest.mark.parametrize("dtype", ["uint8", "int32", "int64", "float32"])
def test_lookup_and_mask(keras, dtype):
    inputs = keras.Input((None,), dtype=dtype)
    vectors = keras.layers.Embedding(7, 17, mask_zero=True)(inputs)
    model = keras.Model(inputs, [vectors, keras.layers.SimpleRNN(2)(vectors)])
    assert_matches_keras(model, IDS.astype(dtype), formats=["keras"])


@pytest.mark.parametrize("shape", [(), (2, 2)])
def test_ids_of_any_rank_are_truncated(keras, shape):
    ids = np.array([-0.9, 0.5, 2.99, 6.9], "float32").reshape(-1, *shape)
    assert_matches_keras(embedder(keras, "float32", shape), ids, formats=["h5"])


def test_negative_ids_count_from_the_end_in_keras_3(keras3):
    assert_matches_keras(embedder(keras3, "int32"), -IDS.astype("int32") - 1)


@pytest.mark.parametrize(
    ("dtype", "wrong"), [("float32", [7, np.nan, np.inf, -np.inf, 2.0**32]), ("int64", [7, 2**32, -(2**32)])]
)
def test_ids_outside_the_table_are_an_error(keras, dtype, wrong, tmp_path):
    predict = predictor(save(embedder(keras, dtype), tmp_path, "keras"))
    for value in [*wrong, -8 if keras.__name__ == "keras" else -1]:
        with pytest.raises(InputError, match="an id is not in the range"):
            predict(np.array([[1, 2], [3, value]], dtype))


@pytest.mark.parametrize("options", [{"mask_zero": True}, {"tie_weights": False, "logit_soft_cap": 0.01}])
def test_reversible_embedding(keras3, options):
    inputs = keras3.Input((4,), dtype="int32")
    layer = keras3.layers.ReversibleEmbedding(7, 3, **options)
    hidden = keras3.layers.GRU(3, return_sequences=True)(layer(inputs))
    assert_matches_keras(keras3.Model(inputs, layer(hidden, reverse=True)), IDS.astype("int32"))


def test_masking_needs_every_feature_to_match(keras):
    inputs = keras.Input((None, 3))
    masked = keras.layers.Masking(-1.5)(inputs)
    x = normal(2, 4, 3)
    x[0, 1] = x[1, 2, :2] = -1.5
    x[1, 3] = 0
    assert_matches_keras(keras.Model(inputs, [masked, keras.layers.GRU(2)(masked)]), x)


def test_an_embedding_with_lora(keras3):
    ids, layers = keras3.Input((3,), dtype="int32"), [keras3.layers.Embedding(5, 2) for _ in range(2)]
    model = keras3.Model(ids, [layer(ids) for layer in layers])
    for layer in layers:
        layer.enable_lora(2, lora_alpha=3)
    layers[1].trainable = False
    assert_matches_keras(model, np.array([[0, 4, 2]], "int32"))
