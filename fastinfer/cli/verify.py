"""Compare a model's results with those of the Keras that saved it, or a --precision with float32."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import fastinfer
from fastinfer.cli.arguments import add_model, load_model, model_spec, positive_int
from fastinfer.cli.real_keras import RealKeras
from fastinfer.compare.case import Case
from fastinfer.errors import FastInferError, InputError
from fastinfer.graph.oracle import Array
from fastinfer.loading.input_specs import Rows
from fastinfer.scoring.parts import Request
from fastinfer.scoring.sources import first_rows
from fastinfer.util.nest import flatten

_ROWS = 4
_REPORT_ROWS = 10_000
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 2e-2  # where Keras computes in half precision


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add(
        "--input",
        "--data",
        type=Path,
        metavar="FILE",
        help="take the first rows of this file (default: random)",
    )
    rows = f"rows to compare on (default: {_ROWS}); with --precision, rows to time (default: 1)"
    add("--batch", type=positive_int, metavar="N", help=rows)
    add("--tolerance", type=float, metavar="X", help=f"of an output's largest value (default: {_TOLERANCE})")


def run(options: argparse.Namespace) -> None:
    loaded = load_model(options, _rows(options))  # a file that fastinfer refuses never reaches Keras
    model = loaded.model
    if options.precision != "float32":
        _report_accuracy(options, model)
        return
    rows = options.batch or model.inputs[0].shape[0] or _ROWS
    if options.input:
        inputs = first_rows(options.input, Request(model.inputs, rows))
    elif any(port.dtype == "string" for port in model.inputs):
        raise InputError("the model takes text, which cannot be made up: pass --input")
    else:
        inputs = Case.of_loaded(model_spec(options), loaded, rows).pool()[0]
    is_half = any("float16" in x.dtype for ports in model._built.lowered.results.values() for x in ports)
    usual = _HALF_TOLERANCE if is_half else _TOLERANCE
    tolerance = usual if options.tolerance is None else options.tolerance

    loaded.require_exact(inputs)
    ours = flatten(model.predict_on_batch(inputs))
    keras = RealKeras(model_spec(options), model)
    theirs, by_layer = keras.run(inputs)
    error = _error(ours, theirs)
    if error <= tolerance:
        print(
            f"fastinfer agrees with {keras.title} on {len(inputs[0])} rows: the largest error is {error:.1e}."
        )
        return
    message = f"the results differ from those of {keras.title} by {error:.1e}, more than {tolerance:.0e}"
    raise FastInferError(f"{message}. {_first_difference(options, model, inputs, by_layer, tolerance)}")


def _rows(options: argparse.Namespace) -> Rows | None:
    return Rows(options.input) if options.input else None


def _report_accuracy(options: argparse.Namespace, model: fastinfer.Model) -> None:
    if not options.input or options.tolerance is not None:
        raise InputError("the error of a precision is reported on real rows: pass --data, and no --tolerance")
    print(
        fastinfer.accuracy_report(
            model, first_rows(options.input, Request(model.inputs, _REPORT_ROWS)), options.batch or 1
        )
    )


def _first_difference(
    options: argparse.Namespace,
    model: fastinfer.Model,
    inputs: list[Array],
    by_layer: dict[str, list[Array]],
    tolerance: float,
) -> str:
    known = [layer for layer, ports in model._built.lowered.results.items() if ports]
    layers = {x.name: x for x in known if sum(other.name == x.name for other in known) == 1}
    names = [name for name in by_layer if name in layers]
    inner = load_model(options, _rows(options), outputs=names).model if names else None
    results = (
        list(zip(inner.output_names, flatten(inner.predict_on_batch(inputs)), strict=True)) if inner else []
    )
    for name in names:
        if (error := _error([y for owner, y in results if owner == name], by_layer[name])) > tolerance:
            return f"The first to differ is {layers[name]}, by {error:.1e}"
    if not names:
        return "The model has no layers that can be compared by themselves"
    return "No layer differs when its result is asked for, so the cause is a shared layer or a fusion"


def _error(ours: Sequence[Array], theirs: Sequence[Array]) -> float:
    """The largest, relative to the largest value of its output."""
    if [y.shape for y in ours] != [y.shape for y in theirs]:
        return np.inf
    errors = [0.0]
    for a, b in ((a.astype("float64"), b.astype("float64")) for a, b in zip(ours, theirs, strict=True)):
        differs = (a != b) & ~(np.isnan(a) & np.isnan(b))
        gap = np.nan_to_num(abs(a[differs] - b[differs]), nan=np.inf, posinf=np.inf).max(initial=0)
        errors.append(gap / (abs(b[np.isfinite(b)]).max(initial=0) or 1))
    return float(max(errors))
