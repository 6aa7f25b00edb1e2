"""Write a model as a C library, or as a wheel that needs only NumPy."""

import argparse
import sys
import warnings
from pathlib import Path

from fastinfer.cli.arguments import add_model, load_model

_OPTIONS = ("name", "format", "target", "cpu", "version", "cc")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write into")
    add("--name", default="model", help="of the files, the functions and the package (default: model)")
    add("--format", choices=["c", "wheel"], default="c", help="(default: c)")
    add(
        "--target",
        metavar="SYSTEM",
        help="x86_64-linux-gnu, aarch64-linux-gnu, x86_64-windows or aarch64-macos (default: this one)",
    )
    add(
        "--cpu", metavar="NAME", help="only for this one: native, x86-64-v3, cortex-a76... (default: for all)"
    )
    add("--version", help="of a wheel (default: one made from its content)")
    add("--cc", metavar="COMMAND", help="the C compiler that links the libraries")


def run(options: argparse.Namespace) -> None:
    model = load_model(options).model
    with warnings.catch_warnings(record=True) as caught:
        written = model.export(options.output, **{key: getattr(options, key) for key in _OPTIONS})
    for warning in caught:
        print(f"fastinfer export: {warning.message}", file=sys.stderr)
    print(*written, sep="\n")
