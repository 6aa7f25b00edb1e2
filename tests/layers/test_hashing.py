"""Hashes of strings, of integers that the graph computes, and of crossed features."""

import numpy as np
import pytest
from reference import assert_matches_keras
from side_by_side import side_by_side

from fastinfer.layers.hashes.siphash import siphash

WORDS = np.array([["pear"], [""], ["Äpfel"], ["a rather longer string, of over 32 bytes"]], object)


def integers_of_every_length():
    rng = np.random.default_rng(0)
    edges = [10**power + step for power in range(19) for step in (-1, 0)]
    between = [int(x) for power in range(18) for x in rng.integers(10**power, 10 ** (power + 1), 20)]
    values = [*edges, *between, 2**63 - 1]
    return np.array([*values, *(-x for x in values), -(2**63)])[:, None]


def test_computed_integers_of_every_length(keras):
    x, hashing = keras.Input((1,), dtype="int64"), keras.layers.Hashing
    computed = keras.layers.Reshape((1, 1), dtype="int64")(x)
    layers = [hashing(2**62 + 1), hashing(1000, salt=[5, -7]), hashing(3, mask_value=10)]
    model = keras.Model(x, [layer(computed) for layer in layers])
    assert_matches_keras(model, integers_of_every_length(), formats=["keras"])


@pytest.mark.slow
def test_hashes_in_plain_kernels(keras3):
    x = keras3.Input((1,), dtype="int64")
    model = keras3.Model(x, keras3.layers.HashedCrossing(1000)([x, x]))
    assert_matches_keras(model, integers_of_every_length(), formats=["keras"], backend="numba")


def test_floats_are_masked_before_they_are_cut_to_integers(keras3):
    layers = [keras3.layers.Hashing(9, mask_value=0.0), keras3.layers.Hashing(4, output_mode="one_hot")]
    x = np.array([0, 0.5, -3.7, 1e10], "float32").reshape(-1, 1, 1)
    assert_matches_keras(side_by_side(keras3, (1, 1), layers), x, formats=["keras"])


def test_salted_strings_and_a_mask_of_bytes(keras):
    layers = [keras.layers.Hashing(1000, salt=3), keras.layers.Hashing(1000, mask_value=b"pear")]
    assert_matches_keras(side_by_side(keras, (1,), layers, "string"), WORDS)


def test_siphash_is_tensorflows_at_every_length():
    tf = pytest.importorskip("tensorflow")
    texts = [np.random.default_rng(size).bytes(size) for size in range(270)]
    expected = tf.strings.to_hash_bucket_strong(texts, 2**62 + 1, [-1, 2]).numpy().tolist()
    assert [siphash(text, [-1, 2]) % (2**62 + 1) for text in texts] == expected


def test_hashed_buckets_for_unknown_tokens(keras3):
    layers, ids, words = keras3.layers, keras3.Input((1,), dtype="int64"), keras3.Input((1,), dtype="string")
    options = {"num_oov_indices": 50, "oov_method": "farmhash", "vocabulary": [7]}
    outputs = [layers.IntegerLookup(**options, salt=salt)(ids) for salt in (None, 3)]
    outputs.append(layers.StringLookup(vocabulary=["pear"], num_oov_indices=50, salt=[1, 2])(words))
    given = [np.array([[7], [-3], [2**40], [0]]), WORDS]
    assert_matches_keras(keras3.Model([ids, words], outputs), given, formats=["keras"])


def test_hashed_crossing(keras):
    layers, crossing = keras.layers, keras.layers.HashedCrossing
    word, number, size = (keras.Input((1,), dtype=dtype) for dtype in ("string", "int64", "float32"))
    flat = [keras.Input((), dtype=dtype) for dtype in ("int32", "string")]
    bucket = layers.Discretization([-1, 0, 1])(layers.Rescaling(0.5)(size))
    outputs = [
        crossing(2**62 + 1)([word, number]),
        crossing(1000, dtype="int32")((bucket, layers.StringLookup(vocabulary=["pear"])(word))),
        layers.Dense(2)(crossing(7, output_mode="one_hot")([number, layers.Hashing(9)(word)])),
        crossing(1000)(flat),
        crossing(5, output_mode="one_hot")(flat),
    ]
    if keras.__name__ == "tf_keras":  # Keras 3 takes only two
        outputs.append(crossing(1000)([word, bucket, word]))
    numbers, sizes = np.array([[0], [-1], [2**63 - 1], [12]]), np.array([[-3], [-1], [1], [9]], "float32")
    given = [WORDS, numbers, sizes, np.array([1, -1, 0, 2**31 - 1], "int32"), WORDS[:, 0]]
    assert_matches_keras(keras.Model([word, number, size, *flat], outputs), given)
