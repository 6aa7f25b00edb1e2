"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from fastinfer.errors import InputError
from fastinfer.loading import input_specs
from fastinfer.loading.input_specs import InputSpec, Rows
from fastinfer.loading.spec import Loaded, ModelSpec
from fastinfer.runtime.options import PRECISIONS


def add_model(parser: argparse.ArgumentParser) -> None:
    kinds = "a .keras or .h5 file, a SavedModel, or the model.json of TensorFlow.js"
    parser.add_argument("model", type=Path, metavar="MODEL", help=kinds)
    add_loading(parser)


def add_loading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("loading the model").add_argument
    add("--weights", type=Path, metavar="PATH", help="a file or checkpoint, if MODEL is an architecture JSON")
    add("--signature", metavar="NAME", help="of a SavedModel")
    code = "Python code to import, with the model's own classes and functions; may be repeated"
    add("--custom-objects", action="append", default=[], metavar="FILE_OR_MODULE", help=code)
    row = "a row of an input, if the file declares none, as in int32:20. Repeat it for each input"
    add("--input-spec", action="append", default=[], type=_input_spec, metavar=input_specs.FORM, help=row)
    add("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    add("--precision", choices=PRECISIONS, default="float32", help="default: float32")
    add("--calibration", type=Path, metavar="FILE", help="sample rows, for int8")


def _input_spec(text: str) -> InputSpec:
    try:
        return InputSpec.parse(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def model_spec(options: argparse.Namespace, path: Path | None = None) -> ModelSpec:
    return ModelSpec(
        path or options.model,
        options.weights,
        options.signature,
        tuple(options.custom_objects),
        tuple(options.input_spec),
        options.calibration,
    )


def running_options(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `add_loading` that `model_spec` leaves out, as those of `load`."""
    return {"device": options.device, "precision": options.precision}


def load_model(options: argparse.Namespace, rows: Rows | None = None, **more: Any) -> Loaded:
    """The model that the arguments of `add_model` name."""
    loaded = model_spec(options).load(rows, **running_options(options) | more)
    if options.input_spec and not loaded.specs:
        raise InputError("--input-spec has no effect, since this model declares its inputs")
    return loaded


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
