"""Write a C header and libraries that run a model without Python."""

import argparse
import sys
import warnings
from pathlib import Path

from fastinfer.cli.arguments import add_model, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write into")
    add("--name", default="model", help="of the files, and the prefix of the functions (default: model)")
    add("--target", metavar="TRIPLE", help="x86_64-linux-gnu or aarch64-linux-gnu (default: this machine)")
    add(
        "--cpu",
        metavar="NAME",
        help="such as x86-64-v3 or cortex-a76 (default: this one, or the target's oldest)",
    )
    add("--cc", metavar="COMMAND", help="the C compiler that links the libraries")


def run(options: argparse.Namespace) -> None:
    model = load_model(options).model
    with warnings.catch_warnings(record=True) as caught:
        written = model.export(
            options.output, name=options.name, target=options.target, cpu=options.cpu, cc=options.cc
        )
    for warning in caught:
        print(f"fastinfer export: {warning.message}", file=sys.stderr)
    print(*written, sep="\n")
