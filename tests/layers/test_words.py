"""The compiled way from texts to ids gives what Python's own `split` and a dict give."""

import pickle
import string

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastinfer.layers.preprocessing.words import TokenNumberer, WordNumberer

LETTERS = st.lists(st.sampled_from(b"aAb.- \t\x0b\x1c\x85\xc3\x00"), max_size=24).map(bytes)


def standardize(text):
    return text.lower().translate(None, string.punctuation.encode())


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    st.lists(st.lists(LETTERS, max_size=3)),
    st.sets(LETTERS.map(lambda x: x[:2])),
    st.sampled_from([None, 1, 3]),
)
def test_ids(samples, vocabulary, length):
    known = {word: i for i, word in enumerate(sorted(vocabulary), 2)}
    rows = [[known.get(x, 1) for x in standardize(b" ".join(sample)).split()][:length] for sample in samples]
    ids, counts = WordNumberer(None, known, 1, standardize, length)(samples)
    assert (ids.tolist(), counts.tolist()) == ([i for row in rows for i in row], [len(row) for row in rows])


def test_long_short_and_foreign_tokens():
    tokens = ["", "\0", "a\0", "a", "sevenxx", "eightxxx", "eightxxy", "é", "x" * 99, "y" + "x" * 98]
    known = {token.encode(): i for i, token in enumerate(tokens[::2])}
    given = np.array([tokens, [token.encode() for token in tokens]], object).T
    expected = [[known.get(token.encode(), -len(token.encode()))] * 2 for token in tokens]
    assert TokenNumberer(None, known, lambda token: -len(token))(given).tolist() == expected
    assert TokenNumberer(len, known, 0)(np.array(["a", 1], object)) == 2
    words = WordNumberer(None, known, -1, bytes, None)([[" ".join(tokens).encode()]])[0]
    assert words.tolist() == [known.get(token.encode(), -1) for token in tokens[1:]]


def test_tokens_of_every_size_that_differ_in_one_byte():
    """They fill many groups, and lie on both sides of the size up to which a token is its own key."""
    tokens = [
        "x" * i + odd + "x" * (size - i - 1)
        for size in range(1, 41)
        for i in range(size)
        for odd in "\0y\xff"
    ]
    known = {token.encode(): i for i, token in enumerate(tokens[::2])}
    expected = [known.get(token.encode(), -1) for token in tokens]
    assert TokenNumberer(None, known, -1)(np.array(tokens, object)).tolist() == expected
    for length in (None, 64, 65):
        ids, _ = WordNumberer(None, known, -1, bytes, length)([[" ".join(tokens).encode()]])
        assert ids.tolist() == expected[:length]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (64,), (3, 43)])
def test_any_shape_and_an_empty_vocabulary(shape):
    tokens = np.full(shape, "é\n", object)
    np.testing.assert_array_equal(TokenNumberer(None, {}, len)(tokens), np.full(shape, 3), strict=True)


def test_a_string_that_is_not_unicode_is_left_to_python():
    assert TokenNumberer(len, {}, 0)(np.array(["a"] * 70 + ["\ud800"], object)) == 71


def test_its_pickle_needs_no_compiled_code():
    pickled = pickle.dumps(WordNumberer(len, {}, 1, standardize, None))
    assert b"fastinfer" not in pickled
    assert pickle.loads(pickled)([[b"a"], [b"b"]]) == 2
