"""Categories, lookups and text."""

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, normal, predictor, save
from side_by_side import side_by_side

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.layers.hashes.farmhash import fingerprint

ENCODINGS = ("one_hot", "multi_hot", "count")
WORDS = np.array([["pear", "", "fig"], ["Äpfel", "quince", "fig"], ["[UNK]", "plum", "plum"]], object)
SENTENCES = np.array(
    [["The cat sat; the CAT ran!"], ["  Über\tdogs,  and\ncats… isn't it?"], [""], ["the dog ran and ran"]],
    object,
)


def assert_adapted_matches(model, x, folder):
    """Leaves the weights alone, because tf-keras counts an adapted vocabulary among them."""
    assert_close(predictor(save(model, folder, "keras"))(x), keras_result(model, x))


def test_category_encoding(keras):
    column, several, weights = keras.Input((1,), dtype="int64"), keras.Input((3,)), keras.Input((3,))
    encoding = keras.layers.CategoryEncoding
    outputs = [encoding(4, mode)(column) for mode in ENCODINGS]
    outputs += [encoding(4, mode)(several) for mode in ENCODINGS[1:]]
    outputs.append(encoding(4, "count")(several, count_weights=weights))
    given = [np.array([[3], [0]]), np.array([[0, 2, 2], [3, 1, 0]], "float32"), normal(2, 3)]
    assert_matches_keras(keras.Model([column, several, weights], outputs), given)


def test_a_negative_category_is_an_input_error(keras, tmp_path):
    model = side_by_side(keras, (2,), [keras.layers.CategoryEncoding(4, "count")], "int32")
    with pytest.raises(InputError, match="outside 0 to 3"):
        predictor(save(model, tmp_path, "keras"))(np.array([[1, -1]], "int32"))


def test_discretization(keras):
    layers = [keras.layers.Discretization([-1, 0.1, 0.5], output_mode=mode) for mode in ("int", *ENCODINGS)]
    x = np.array([[-2], [-1], [0], [0.1], [0.5], [np.inf]], "float32")
    assert_matches_keras(side_by_side(keras, (1,), layers), x)


def test_adapted_discretization(keras3):
    layer = keras3.layers.Discretization(num_bins=4)
    layer.adapt(normal(100, 3))
    assert_matches_keras(side_by_side(keras3, (3,), [layer]), normal(5, 3))


def lookups(lookup, vocabulary, mask):
    idf = [0.5, 2, 3]
    return [
        lookup(vocabulary=vocabulary),
        lookup(vocabulary=vocabulary, mask_token=mask, num_oov_indices=3),
        lookup(vocabulary=vocabulary, mask_token=mask, output_mode="multi_hot"),
        lookup(vocabulary=vocabulary, output_mode="count", max_tokens=7, pad_to_max_tokens=True),
        lookup(vocabulary=vocabulary, output_mode="tf_idf", idf_weights=idf),
    ]


def test_integer_lookup(keras):
    lookup = keras.layers.IntegerLookup
    layers = [*lookups(lookup, [40, -3, 2**40], 0), lookup(vocabulary=[40, -3], mask_token=9, invert=True)]
    x = np.array([[40, 0, 2**40], [-3, -3, -7], [1, 2, 3], [41, -1, 2**41]])
    assert_matches_keras(side_by_side(keras, (3,), layers, "int64"), x, formats=["keras"])


def test_string_lookup(keras):
    layers = lookups(keras.layers.StringLookup, ["fig", "Äpfel", "plum"], "")
    as_bytes = np.char.encode(WORDS.astype(str), "utf-8")
    model = side_by_side(keras, (3,), layers, "string")
    assert_matches_keras(model, WORDS, WORDS.astype(str), as_bytes, formats=["keras"])


def test_given_vocabularies_in_hdf5(keras, tmp_path):
    layers = lookups(keras.layers.StringLookup, ["fig", "Äpfel", "plum"], "")
    model = side_by_side(keras, (3,), layers, "string")
    assert_close(predictor(save(model, tmp_path, "h5"))(WORDS), keras_result(model, WORDS))


def test_adapted_lookups_beside_a_numeric_input(keras, tmp_path):
    words, ids = keras.layers.StringLookup(output_mode="one_hot"), keras.layers.IntegerLookup(mask_token=0)
    words.adapt(["fig", "plum", "fig", "Äpfel"])
    ids.adapt([7, 7, 3, 12])
    inputs = [keras.Input((2,)), keras.Input((1,), dtype="string"), keras.Input((2,), dtype="int64")]
    outputs = [keras.layers.Dense(2)(inputs[0]), keras.layers.Dense(3)(words(inputs[1])), ids(inputs[2])]
    given = [normal(3, 2), WORDS[:, :1], np.array([[7, 0], [3, 4], [12, -1]])]
    assert_adapted_matches(keras.Model(inputs, outputs), given, tmp_path)


def test_text_vectorization(keras, tmp_path):
    variants = [
        {},
        {"output_sequence_length": 4, "max_tokens": 6},
        {"output_sequence_length": 30, "standardize": "lower", "ngrams": 2},
        {"standardize": "strip_punctuation", "ngrams": (3, 1), "output_mode": "multi_hot"},
        {"standardize": None, "output_mode": "count", "max_tokens": 30, "pad_to_max_tokens": True},
        {"output_mode": "tf_idf"},
        {"split": "character"},
        {"split": None},
    ]
    layers = [keras.layers.TextVectorization(**options) for options in variants]
    for layer in layers:
        layer.adapt(np.array([["The cat sat."], ["the dog, Über ran"], ["the dog ran and ran"]]))
    layers.append(keras.layers.TextVectorization(vocabulary=["cat", "ran"]))
    assert_adapted_matches(side_by_side(keras, (1,), layers, "string"), SENTENCES, tmp_path)


def test_a_text_classifier(keras):
    layers = keras.layers
    words = layers.TextVectorization(vocabulary=["the", "cat", "dog", "ran"])
    stack = [words, layers.Embedding(6, 4, mask_zero=True), layers.GlobalAveragePooling1D(), layers.Dense(2)]
    model = keras.Sequential([keras.Input((), dtype="string"), *stack])
    assert_matches_keras(model, SENTENCES[[0, 1, 3], 0], formats=["keras"])


def test_texts_are_padded_batch_by_batch(keras, tmp_path):
    layers, text = keras.layers, keras.Input((), dtype="string")
    ids = layers.TextVectorization(vocabulary=["a", "b"], name="ids")(text)
    model = keras.Model(text, layers.GlobalAveragePooling1D()(layers.Embedding(4, 3)(ids)))
    path, texts = save(model, tmp_path, "keras"), np.array(["a", "b a", "a b b a b", "b"] * 8 + ["a"], object)
    for batch_size in (None, 2):
        want = model.predict(texts, batch_size=batch_size, verbose=0)
        assert_close(predictor(path)(texts, batch_size=batch_size), want)
    with pytest.raises(InputError, match="different shapes"):
        predictor(path, outputs=["ids"])(texts)


def test_a_batch_without_tokens_is_an_input_error(keras3, tmp_path):
    model = side_by_side(keras3, (1,), [keras3.layers.TextVectorization(vocabulary=["a"])], "string")
    with pytest.raises(InputError, match="no text of the batch has a token"):
        predictor(save(model, tmp_path, "keras"))([[""], ["?"]])


def test_whole_strings_as_tokens(keras):
    modes = ("int", "count")
    layers = [keras.layers.TextVectorization(vocabulary=["fig"], split=None, output_mode=x) for x in modes]
    assert_matches_keras(side_by_side(keras, (3,), layers, "string"), WORDS, formats=["keras"])
    assert_matches_keras(side_by_side(keras, (), layers[:1], "string"), WORDS[1], formats=["keras"])


def test_hashing(keras):
    words, ids = keras.Input((3,), dtype="string"), keras.Input((3,), dtype="int32")
    hashing = keras.layers.Hashing
    outputs = [hashing(1000)(words), hashing(5, mask_value="")(words), hashing(4, output_mode="count")(words)]
    outputs += [hashing(1000)(ids), hashing(7, mask_value=0)(ids)]
    given = [WORDS, np.array([[0, -5, 123456], [1, 2, 3], [9, 0, 77]], "int32")]
    assert_matches_keras(keras.Model([words, ids], outputs), given)


def test_the_fingerprint_is_tensorflows_at_every_length():
    tf = pytest.importorskip("tensorflow")
    texts = [np.random.default_rng(size).bytes(size) for size in range(260)]
    expected = tf.fingerprint(texts).numpy().view("<u8").ravel().tolist()
    assert [fingerprint(text) for text in texts] == expected


def test_bad_text_and_unknown_tokens_are_input_errors(keras3, tmp_path):
    words, ids = keras3.Input((2,), dtype="string"), keras3.Input((1,), dtype="int64")
    outputs = [
        keras3.layers.StringLookup(vocabulary=["a", "b"], num_oov_indices=0)(words),
        keras3.layers.IntegerLookup(vocabulary=[5, 6], num_oov_indices=0)(ids),
    ]
    predict = predictor(save(keras3.Model([words, ids], outputs), tmp_path, "keras"))
    assert [y.tolist() for y in predict([np.array([["b", "a"]]), np.array([[6]])])] == [[[1, 0]], [[1]]]
    for texts, number, problem in [
        (["a", "c"], 5, "not in its vocabulary"),
        (["a", "b"], 7, "not in its vocabulary"),
        (["a", None], 5, "must hold strings"),
        (["a", "b", "a"], 5, "shape"),
    ]:
        with pytest.raises(InputError, match=problem):
            predict([np.array([texts], object), np.array([[number]])])


def shout(text):
    return text + "!"


@pytest.mark.parametrize(
    ("make", "dtype", "reason"),
    [
        (lambda layers: layers.StringLookup(vocabulary=["a"], invert=True), "int64", "invert"),
        (lambda layers: layers.TextVectorization(vocabulary=["a"], standardize=shout), "string", "function"),
        (lambda layers: layers.Flatten(), "string", "not a tensor of numbers"),
    ],
)
def test_refused_preprocessing(keras3, tmp_path, make, dtype, reason):
    path = save(side_by_side(keras3, (1,), [make(keras3.layers)], dtype), tmp_path, "keras")
    with pytest.raises(UnsupportedError, match=reason):
        predictor(path)


def test_hashing_of_booleans(keras3):
    x = keras3.Input((2,), dtype="bool")
    assert_matches_keras(keras3.Model(x, keras3.layers.Hashing(1000)(x)), np.array([[True, False]]))
