"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import Any

import fastinfer
from fastinfer.runtime.options import PRECISIONS
from fastinfer.scoring.samples import load_calibrated


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .keras, .h5 or .hdf5 file")
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="the weights, if MODEL is an architecture JSON"
    )
    add_running(parser)


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32", help="default: float32")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="sample rows, for int8")


def running_options(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `add_running`, as those of `load`, but for the file of samples."""
    return {"device": options.device, "precision": options.precision}


def load_model(options: argparse.Namespace, **more: Any) -> fastinfer.Model:
    """The model that the arguments of `add_model` name."""
    given = running_options(options) | more
    return load_calibrated(options.model, options.calibration, weights=options.weights, **given)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
