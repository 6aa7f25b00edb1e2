"""Encodings over large vocabularies, which are gathered or counted and never built for each id."""

import tracemalloc
from collections import defaultdict

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, normal, randomize, save

import fastinfer
from fastinfer.graph import dims

DEPTH = 3000
WORDS = [f"w{i}" for i in range(DEPTH - 1)]
TEXTS = np.array([["w1 w2 w1 other"], [""], [" ".join(WORDS[::-7] * 2)], ["w2998 " * 5000]], object)


def largest_row(model):
    """The most elements that one row has in any tensor of the compiled graph, for open sizes of 20."""
    sizes = defaultdict(lambda: 20, {str(dims.BATCH): 1})
    tensors = [x for x in model._built.build.plan.graph.tensors() if not x.is_static]
    return max(dims.evaluate(dims.size(x.shape), sizes) for x in tensors)


def loaded_like_keras(model, given, folder):
    ours = fastinfer.load(save(randomize(model), folder, "keras"))
    assert_close(ours.predict(given, verbose=0), keras_result(model, given))
    return ours


def test_encodings_that_feed_a_product(keras, tmp_path):
    layers, encoding = keras.layers, keras.layers.CategoryEncoding
    one, few, many = (keras.Input((n,), dtype="int64") for n in (1, 6, None))
    numbers, word = keras.Input((6,)), keras.Input((1,), dtype="string")
    idf = np.linspace(0.5, 3, DEPTH - 1)
    weighted = layers.IntegerLookup(vocabulary=list(range(DEPTH - 1)), output_mode="tf_idf", idf_weights=idf)
    buckets = layers.Discretization(np.linspace(-2, 2, DEPTH).tolist(), output_mode="count")
    crossed = layers.HashedCrossing(DEPTH, output_mode="one_hot")([one, word])
    mixed = layers.Concatenate()([numbers, encoding(DEPTH, "multi_hot")(few), numbers, crossed])
    encoded = [
        layers.Dropout(0.5)(encoding(DEPTH, "multi_hot")(many)),
        encoding(DEPTH, "count")(few, count_weights=numbers),
        weighted(many),
        buckets(numbers),
        layers.StringLookup(vocabulary=WORDS, mask_token="", output_mode="multi_hot")(word),
        layers.Hashing(DEPTH, output_mode="one_hot")(word),
        layers.BatchNormalization()(mixed),
    ]
    model = keras.Model([one, few, many, numbers, word], [layers.Dense(3)(x) for x in encoded])
    ids = np.array([[0, 5, 5, DEPTH - 1, 0, 5], [9, 8, 7, 6, 5, 4]])
    given = [ids[:, :1], ids, np.tile(ids, 2000), normal(2, 6), np.array([["w7"], [""]], object)]
    assert largest_row(loaded_like_keras(model, given, tmp_path)) < 200


def test_one_hot_vectors_and_ids_out_of_range(keras3, tmp_path):
    layers, ids = keras3.layers, keras3.Input((4,), dtype="int32")
    hot = keras3.ops.one_hot(ids, DEPTH)
    encoded = [
        hot,
        hot[:, ::-2],
        layers.Flatten()(hot),
        layers.GlobalAveragePooling1D()(hot),
        keras3.ops.cast(keras3.ops.one_hot(ids, DEPTH, dtype="int32"), "float32"),
    ]
    model = keras3.Model(ids, [*(layers.Dense(5)(x) for x in encoded), layers.LSTM(2)(hot)])
    given = np.array([[0, -1, DEPTH, DEPTH - 1], [7, 7, 2**31 - 1, -DEPTH]], "int32")
    assert largest_row(loaded_like_keras(model, given, tmp_path)) < 200


def test_other_readers_get_one_vector_for_each_row(keras, tmp_path):
    ids, weights = keras.Input((None,), dtype="int64"), keras.Input((None,))
    text, encoding = keras.Input((1,), dtype="string"), keras.layers.CategoryEncoding
    outputs = [encoding(DEPTH, mode)(ids) for mode in ("multi_hot", "count")]
    outputs.append(encoding(DEPTH, "count")(ids, count_weights=weights))
    for mode in ("multi_hot", "count"):
        outputs.append(keras.layers.TextVectorization(vocabulary=WORDS, output_mode=mode)(text))
    given = [np.random.default_rng(0).integers(DEPTH, size=(4, 300)), normal(4, 300), TEXTS]
    given[0][0, :3], given[1][1, 5] = [0, DEPTH - 1, 0], np.inf
    model = keras.Model([ids, weights, text], outputs)
    assert largest_row(loaded_like_keras(model, given, tmp_path)) < 2 * DEPTH


def test_bags_of_words(keras, tmp_path):
    text, idf = keras.Input((1,), dtype="string"), {"idf_weights": np.linspace(0.5, 3, DEPTH - 1)}
    bags = [
        keras.layers.TextVectorization(vocabulary=WORDS, output_mode=mode, **options)(text)
        for mode, options in [("multi_hot", {}), ("count", {}), ("tf_idf", idf)]
    ]
    model = keras.Model(
        text, [keras.layers.Dense(units)(x) for units, x in zip((1, 4, 9), bags, strict=True)]
    )
    assert largest_row(loaded_like_keras(model, TEXTS, tmp_path)) < 200


def test_new_weights_even_if_they_are_infinite(keras3, tmp_path):
    ids = keras3.Input((8,), dtype="int32")
    model = keras3.Model(ids, keras3.layers.Dense(3)(keras3.layers.CategoryEncoding(DEPTH, "count")(ids)))
    given = np.arange(16, dtype="int32").reshape(2, 8)
    ours = loaded_like_keras(model, given, tmp_path)
    for first in (5, np.inf, 7):
        weights = [normal(DEPTH, 3, seed=1), normal(3)]
        weights[0][0, 0] = first
        model.set_weights(weights)
        ours.set_weights(weights)
        assert_close(ours.predict(given, verbose=0), keras_result(model, given))


def test_sparse_encodings(keras):
    ids, layers = keras.Input((3,), dtype="int64"), keras.layers
    encoded = [layers.CategoryEncoding(depth, "count", sparse=True)(ids) for depth in (4, DEPTH)]
    model = keras.Model(ids, [layers.Dense(2)(x) for x in encoded])
    assert_matches_keras(model, np.array([[0, 3, 3], [1, 2, 0]]), formats=["keras"])


@pytest.mark.parametrize("options", [{"output_mode": "count"}, {"output_sequence_length": 1000}])
def test_memory_with_one_long_text_among_many(keras3, tmp_path, options):
    words = keras3.layers.TextVectorization(vocabulary=WORDS, **options)
    model = keras3.Sequential([keras3.Input((), dtype="string"), words, keras3.layers.Dense(2)])
    kinds, chosen = ["w1 w2", "w3", " ".join(WORDS)], np.arange(6000) % 2
    chosen[2500] = 2
    ours, texts = fastinfer.load(save(model, tmp_path, "keras")), [kinds[i] for i in chosen]
    tracemalloc.start()
    try:
        got = ours.predict(texts, verbose=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 << 20
    assert_close(got, keras_result(model, np.array(kinds, object))[chosen])
