"""Time the calls that people write: lists, tables, new weights, texts, float64 and the plain kernels."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import keras
import numpy as np
import pandas
import tensorflow as tf

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.tables import Table
from bench.turns import side_by_side
from fastinfer.compare.process import pinned
from fastinfer.compare.text import microseconds

_TEXTS, _WORDS, _VOCABULARY = 2000, 200, 20_000

Pair = tuple[
    str, Callable[[], object], str, Callable[[], object]
]  # a call, and that which it is held against


def _arguments() -> Iterator[Pair]:
    model = store.case(CATALOG["tiny"], 1).load()
    x = np.random.default_rng(0).standard_normal((1, 24), "float32")
    for title, call in {
        "`predict([[...]])`": partial(model.predict, x.tolist()),
        "`predict(data_frame)`": partial(model.predict, pandas.DataFrame(x.astype("float64"))),
        "`set_weights`": partial(model.set_weights, model.get_weights()),
    }.items():
        yield f"tiny, {title}", call, "`predict(array)`", partial(model.predict, x)


def _texts() -> Iterator[Pair]:
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = list(dict.fromkeys("".join(rng.choice(letters, n)) for n in rng.integers(2, 10, 2 * _VOCABULARY)))
    drawn = np.array(words, object)[(rng.zipf(1.2, (_TEXTS, _WORDS)) - 1) % len(words)]
    texts = np.array([" ".join(row).capitalize() + "." for row in drawn], object)
    known = words[:_VOCABULARY]
    cases: dict[str, tuple[Any, Any]] = {
        f"TextVectorization, {_TEXTS:,} texts of {_WORDS} words": (
            keras.layers.TextVectorization(vocabulary=known, output_sequence_length=_WORDS),
            texts[:, None],
        ),
        f"StringLookup, {drawn.size:,} words": (keras.layers.StringLookup(vocabulary=known), drawn),
    }
    for title, (layer, x) in cases.items():
        model = keras.Sequential([keras.Input(x.shape[1:], dtype="string"), layer])
        theirs = tf.function(model)
        ours = partial(fastinfer.from_keras(model, threads=1).predict, x)
        yield (
            title,
            ours,
            "Keras in `tf.function`",
            partial(lambda f, x: f(tf.constant(x)).numpy(), theirs, x),
        )


def _with_options(**options: str) -> Iterator[Pair]:
    for entry in (x for x in CATALOG.values() if x.group == "main" and not x.network):
        for batch in entry.batches:
            case = store.case(entry, batch)
            usual, other, [x] = case.load(threads=1), case.load(threads=1, **options), case.pool()[0]
            title = f"{entry.name} at batch {batch}, {', '.join(f'`{k}={v!r}`' for k, v in options.items())}"
            given = x.astype(other.inputs[0].dtype)
            yield title, partial(other.predict, given), "the defaults", partial(usual.predict, x)


def main() -> None:
    lines = []
    with pinned(1):
        for pairs in (
            _arguments(),
            _texts(),
            _with_options(precision="float64"),
            _with_options(backend="numba"),
        ):
            for title, call, against, usual in pairs:
                seconds, other = side_by_side(call, usual)
                lines.append([title, microseconds(seconds), against, f"{seconds / other:.2f}"])
    print(f"{machine.hardware()['CPU']}\n")
    print(Table(["Call", "µs", "Against", "Times as long"], "<><>", lines).markdown())


if __name__ == "__main__":
    main()
