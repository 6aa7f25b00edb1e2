"""A dense network as one would write it by hand in float32 NumPy: straight-line code, in place."""

from functools import partial
from typing import Any

import numpy as np

from fastinfer.compare.case import Case
from fastinfer.compare.engines.route import Predict, Routes
from fastinfer.compare.engines.steps import read_steps

_ACTIVATIONS = {
    "linear": "pass",
    "relu": "maximum({y}, zero, out={y})",
    "tanh": "tanh({y}, {y})",
    "sigmoid": "negative({y}, {y}); exp({y}, {y}); {y} += one; reciprocal({y}, {y})",
    "softmax": "{y} -= top({y}, -1, keepdims=True); exp({y}, {y}); {y} /= total({y}, -1, keepdims=True)",
}


def routes(case: Case, threads: int) -> Routes:
    if case.fed_as:
        return {}  # NumPy would compute in float64; the worker adds routes that cast first
    return {
        "dot": partial(_write_out, case, "{x}.dot({w})"),
        "matmul": partial(_write_out, case, "{x} @ {w}"),
    }


def _write_out(case: Case, product: str) -> Predict:
    """Generates straight-line code, since a loop would add its own time. No text of the file enters it."""
    steps, outputs = read_steps(case, {"Dense", "Rescaling"}, _ACTIVATIONS)
    names: dict[str, Any] = {
        **{ufunc.__name__: ufunc for ufunc in (np.maximum, np.tanh, np.negative, np.exp, np.reciprocal)},
        "top": np.maximum.reduce,
        "total": np.add.reduce,
        "zero": np.zeros((), np.float32),
        "one": np.ones((), np.float32),
    }
    lines = ["def predict(v0):"]
    for n, step in enumerate(steps, 1):
        if step.class_name == "Rescaling":
            names |= {f"{key}{n}": np.asarray(step.config[key], np.float32) for key in ("scale", "offset")}
            lines.append(f"v{n} = v{step.reads[0]} * scale{n}")
            if names[f"offset{n}"].any():
                lines.append(f"v{n} += offset{n}")
            continue
        names[f"kernel{n}"] = step.weights["kernel"]
        lines.append(f"v{n} = " + product.format(x=f"v{step.reads[0]}", w=f"kernel{n}"))
        if "bias" in step.weights:
            names[f"bias{n}"] = step.weights["bias"][None]  # equal ranks take NumPy's quickest loop
            lines.append(f"v{n} += bias{n}")
        lines.append(_ACTIVATIONS[step.config["activation"]].format(y=f"v{n}"))
    lines.append("return " + ", ".join(f"v{n}" for n in outputs))
    exec("\n    ".join(lines), names)
    predict: Predict = names["predict"]
    return predict
