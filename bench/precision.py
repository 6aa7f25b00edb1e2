"""What int8, bfloat16 and pruning gain on one core, and what the first two cost on trained networks."""

import argparse
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import fastinfer
from bench import machine, store
from bench.catalog import CATALOG
from bench.tables import Table
from fastinfer.compare.case import Case
from fastinfer.compare.compare import Comparison, Result
from fastinfer.compare.engines import engines_for
from fastinfer.compare.text import microseconds
from fastinfer.cpu.target import host_target

_DENSE = [("dense-large", 1), ("dense-large", 64)]
_ROWS = {"int8": [*_DENSE, ("resnet", 1)], "bfloat16": _DENSE}
_SPARSITIES = (0.9, 0.5)
_FOLDS = 3


def speed(rounds: int) -> Iterator[list[str]]:
    def line(name: str, batch: int, form: str, ours: Result, others: list[Result]) -> list[str]:
        assert ours.median, ours.problem
        ratios = [f"{other.median / ours.median:.2f}" if other.median else "failed" for other in others]
        return [name, str(batch), form, microseconds(ours.median), *ratios, *["-"] * (3 - len(ratios))]

    with Comparison() as comparison, TemporaryDirectory() as folder:
        for precision, rows in _ROWS.items():
            for name, batch in rows:
                case = replace(store.case(CATALOG[name], batch), precision=precision)
                ours, *others = comparison.run(case, [(x, 1) for x in engines_for(precision)], rounds)
                yield line(name, batch, precision, ours, others)
        for sparsity in _SPARSITIES:
            for name, batch in _DENSE:
                whole = store.case(CATALOG[name], batch)
                pruned = Case.of(
                    _pruned(whole.model, sparsity, Path(folder)), batch, Path(folder) / str(sparsity)
                )
                # Two models cannot take turns within a round, so their rounds do.
                pairs = [
                    [comparison.run(x, [("fastinfer", 1)], 1)[0] for x in (pruned, whole)]
                    for _ in range(rounds)
                ]
                ours, theirs = (
                    sorted(x, key=lambda r: r.median or 0)[rounds // 2] for x in zip(*pairs, strict=True)
                )
                yield line(name, batch, f"{sparsity:.0%} zeros", ours, [theirs])


def _pruned(path: Path, sparsity: float, folder: Path) -> Path:
    """The model without that share of the weights of each kernel, the smallest first."""
    import keras

    model, pruned = keras.saving.load_model(path), folder / str(sparsity) / "model.keras"
    model.set_weights(
        [x * (abs(x) > np.quantile(abs(x), sparsity)) if x.ndim > 1 else x for x in model.get_weights()]
    )
    shutil.rmtree(pruned.parent, ignore_errors=True)
    pruned.parent.mkdir()
    model.save(pruned)
    return pruned


def _untrained(name: str) -> Any:
    from keras import Input, Sequential, layers

    if name == "dense":
        hidden = [layers.Flatten(), layers.Dense(512, "relu"), layers.Dense(256, "relu")]
    else:
        convolutions = [
            layers.Conv2D(32, 3, activation="relu"),
            layers.Conv2D(64, 3, 2, "same", activation="relu"),
        ]
        hidden = [*convolutions, layers.Flatten(), layers.Dense(128, "relu")]
    return Sequential([Input((8, 8, 1)), layers.Rescaling(1 / 16), *hidden, layers.Dense(10, "softmax")])


def accuracy() -> Iterator[list[str]]:
    """On the 1,797 digits of Alpaydin and Kaynak, each predicted by a network that was trained on others."""
    import keras
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    images, folds = pixels.reshape(-1, 8, 8, 1), np.arange(len(labels)) % _FOLDS
    for name in ("dense", "cnn"):
        right = np.zeros(4)
        for fold in range(_FOLDS):
            keras.utils.set_random_seed(fold)
            model, is_held_out = _untrained(name), folds == fold
            model.compile("adam", "sparse_categorical_crossentropy")
            model.fit(images[~is_held_out], labels[~is_held_out], epochs=15, verbose=0)
            forms: list[dict[str, Any]] = [{"precision": x} for x in ("float32", "bfloat16", "int8")]
            for i, options in enumerate([*forms, forms[-1] | {"calibration": images[~is_held_out][:200]}]):
                scores = fastinfer.from_keras(model, **options).predict(images[is_held_out])
                right[i] += np.sum(scores.argmax(-1) == labels[is_held_out])
        yield [name, *(f"{count / len(labels):.2%}" for count in right)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.precision", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    store.keep_bytecode()
    target = host_target()
    dots = ["bytes"] * target.has_byte_dot + ["bfloat16"] * target.has_bfloat16_dot
    print(f"{machine.hardware()['CPU']}: {target.isa}. Dot products: {', '.join(dots) or 'none'}\n")
    heads = ["Model", "Batch", "Form", "µs", "float32", "int8 LiteRT", "int8 ONNX Runtime"]
    print(Table(heads, "<><>>>>", list(speed(rounds))).markdown(), end="\n\n", flush=True)
    print(
        Table(
            ["Network", "float32", "bfloat16", "int8", "int8, calibrated"], "<>>>>", list(accuracy())
        ).markdown()
    )


if __name__ == "__main__":
    main()
