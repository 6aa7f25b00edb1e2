"""The compiled way from texts to ids gives what Python's own `split` and a dict give."""

import pickle
import string

import numpy as np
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


def test_its_pickle_needs_no_compiled_code():
    pickled = pickle.dumps(WordNumberer(len, {}, 1, standardize, None))
    assert b"fastinfer" not in pickled
    assert pickle.loads(pickled)([[b"a"], [b"b"]]) == 2
