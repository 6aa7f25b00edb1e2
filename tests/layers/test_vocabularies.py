"""Vocabularies in the forms in which users give them and Keras saves them."""

import zipfile

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, keras_result, predictor, save
from side_by_side import side_by_side

import fastinfer
from fastinfer.errors import UnsupportedError

TOKENS = np.array([[b"red"], ["grün".encode()], [b"gr\xfcn"], [b"[UNK]"], [b""], [b"a\r"], [b"a"]], object)


def adapted(keras, tokens, **options):
    layer = keras.layers.StringLookup(**options)
    layer.adapt(pytest.importorskip("tensorflow").constant(tokens))
    return side_by_side(keras, (1,), [layer], "string")


def with_vocabulary_file(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, change(data) if name.endswith("vocabulary.txt") else data)
    return path


def test_vocabularies_of_bytes(keras):
    lookup, words = keras.layers.StringLookup, [b"red", "grün".encode()]
    layers = [
        lookup(vocabulary=words),
        lookup(vocabulary=[b"[UNK]", *words]),  # to Keras it is not the special token
        lookup(vocabulary=[b"", b"?", *words], mask_token=b"", oov_token=b"?"),
        lookup(vocabulary=words, encoding="latin-1", output_mode="one_hot"),
        lookup(vocabulary=["[UNK]", "a\r", "red\0", "x\ny"]),
        keras.layers.TextVectorization(vocabulary=words, output_sequence_length=2),
    ]
    assert_matches_keras(side_by_side(keras, (1,), layers, "string"), TOKENS)


def test_an_adapted_vocabulary_is_read_as_keras_reads_it(keras, tmp_path):
    path = save(
        adapted(keras, [b"gr\xfcn", b"a\r", b"a\r", b"a\r", b"red", b"red"], encoding="latin-1"),
        tmp_path,
        "keras",
    )
    assert_close(predictor(path)(TOKENS), keras_result(keras.models.load_model(path), TOKENS))


def test_a_vocabulary_saved_on_windows(keras3, tmp_path):
    model = adapted(keras3, ["red", "grün"])
    path = with_vocabulary_file(save(model, tmp_path, "keras"), lambda data: data.replace(b"\n", b"\r\n"))
    assert_close(predictor(path)(TOKENS), keras_result(model, TOKENS))
    with pytest.raises(UnsupportedError, match="code page"):
        predictor(with_vocabulary_file(path, lambda data: data.decode().encode("cp1252")))


@pytest.mark.parametrize("token", ["a\nb", "a\rb"])
def test_a_learnt_token_with_a_line_break_is_refused(keras3, tmp_path, token):
    with pytest.raises(UnsupportedError, match="line break or a carriage return"):
        predictor(save(adapted(keras3, [token, "c"]), tmp_path, "keras"))


def test_special_tokens_that_keras_would_not_recognise_again_are_refused(keras2, tmp_path):
    tensor = pytest.importorskip("tensorflow").constant(["[UNK]", "red"])
    model = side_by_side(keras2, (1,), [keras2.layers.StringLookup(vocabulary=tensor)], "string")
    with pytest.raises(UnsupportedError, match="2 tokens when it was saved, but Keras would read 3"):
        predictor(save(model, tmp_path, "h5"))


@pytest.mark.parametrize(
    ("token", "encoding"), [(b"a\r", "utf-8"), (b"gr\xfcn", "latin-1"), (b"\xfc", "utf-8")]
)
def test_a_live_token_that_saving_would_change_is_refused(keras, token, encoding):
    with pytest.raises(UnsupportedError, match="cannot save the token"):
        fastinfer.from_keras(adapted(keras, [token], encoding=encoding))


def test_float64_reaches_lookups_whole(keras):
    layers = [keras.layers.IntegerLookup(vocabulary=[2**24 + 1]), keras.layers.Discretization([0.1])]
    layers += [keras.layers.Hashing(1000)] if keras.__name__ == "keras" else []
    model = side_by_side(keras, (1,), layers, "float64")
    assert_matches_keras(model, np.array([[2.0**24 + 1], [0.1]]), formats=["keras"])
