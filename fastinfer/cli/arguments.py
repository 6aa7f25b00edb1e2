"""Arguments that several commands share."""

import argparse
from pathlib import Path
from typing import Any

import fastinfer


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a .keras, .h5 or .hdf5 file")
    parser.add_argument(
        "--weights", type=Path, metavar="FILE", help="the weights, if MODEL is an architecture JSON"
    )
    add_running(parser)


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: cpu)")


def running_options(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of `add_running`, as those of `load`."""
    return {"device": options.device}


def load_model(options: argparse.Namespace, **more: Any) -> fastinfer.Model:
    """The model that the arguments of `add_model` name."""
    return fastinfer.load(options.model, weights=options.weights, **running_options(options) | more)


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)
