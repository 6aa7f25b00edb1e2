"""Real files with the outputs that their Keras gave, from the folder that FASTINFER_TEST_MODELS names.

Each case is a folder with the model, `meta.json`, and `case.npz` (inputs x0, x1, ... and outputs y0, ...).
The model is a file `model.*`, or a folder `saved_model` or `tfjs`.
"""

import contextlib
import json
import os
from pathlib import Path

import numpy as np
import pytest

import fastinfer

FOLDER = os.environ.get("FASTINFER_TEST_MODELS")
CASES = sorted(path.parent for path in Path(FOLDER).glob("*/meta.json")) if FOLDER else []


def load(case):
    meta = json.loads((case / "meta.json").read_text())
    [path, *_] = (x for name in ("saved_model", "tfjs", "model.*") for x in sorted(case.glob(name)))
    weights = {"weights": case / meta.get("weights", "weights.h5")} if path.suffix == ".json" else {}
    return fastinfer.load(path, **weights, **meta.get("load", {}))


@pytest.mark.parametrize("case", CASES, ids=[x.name for x in CASES])
def test_published_model(case):
    meta = json.loads((case / "meta.json").read_text())
    if meta.get("or_random"):  # it was saved with training=True, so it has no stored outputs
        with contextlib.suppress(fastinfer.UnsupportedError):
            model = load(case)
            x = np.ones((2, *model.input_shape[1:]))
            assert (model.predict(x) != model.predict(x)).any()
        return
    if meta["expect"] == "refuse":
        with pytest.raises(fastinfer.FastInferError):
            load(case)
        return
    arrays = np.load(case / "case.npz")
    inputs, expected = (
        [arrays[f"{kind}{i}"] for i in range(sum(key[0] == kind for key in arrays))] for kind in "xy"
    )
    results = load(case).predict(
        dict(zip(meta["input_keys"], inputs, strict=True)) if meta.get("input_keys") else inputs
    )
    if meta.get("output_keys"):
        results = [results[key] for key in meta["output_keys"]]
    for got, want in zip(results if isinstance(results, list) else [results], expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(
            got, want, rtol=0, atol=meta.get("tolerance", 1e-4) * np.abs(want).max() + 1e-6
        )
