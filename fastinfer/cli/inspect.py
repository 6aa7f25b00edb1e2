"""Show a model's inputs, outputs and layers, what was fused, and what is unsupported."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from fastinfer.cli.arguments import add_model, load_model, positive_int
from fastinfer.compare.case import Case
from fastinfer.compare.text import columns, microseconds
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import Layer, Writer, open_model
from fastinfer.formats.bytecode import Unreadable

if TYPE_CHECKING:
    from fastinfer.api.model import Model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--profile", action="store_true", help="time each kernel on random inputs")
    parser.add_argument(
        "--batch", type=positive_int, metavar="N", help="rows a call, for --profile (default: 1)"
    )


def run(options: argparse.Namespace) -> None:
    if options.batch and not options.profile:
        raise InputError("--batch has an effect only with --profile")
    try:
        model = load_model(options)
    except UnsupportedError as error:
        _show_unsupported(options.model, options.weights, error)
        raise UnsupportedError(
            f"{options.model} cannot be run, for the reasons under 'Unsupported'"
        ) from error

    for title, ports in (("Inputs", model.inputs), ("Outputs", model.outputs)):
        _show(title, columns([[port.name, port.dtype, str(port.shape)] for port in ports], "<<<"))
    model.summary()
    print()
    with open_model(options.model, options.weights) as saved:
        lambdas = [x for x in saved.network.walk() if x.class_name == "Lambda"]
        rows = [[x.name, _as_read(x, saved.writer)] for x in lambdas]
    if rows:
        _show("Lambda layers, as read", columns(rows, "<<"))
    if options.profile:
        _show_profile(model, Case.of(options.model, options.batch or 1, weights=options.weights))
    else:
        rows = [[name, ", ".join(layers)] for name, layers in model._kernels()]
        _show("Kernels, with the layers fused into each", _table(rows, "<<"))


def _as_read(layer: Layer, writer: Writer) -> str:
    from fastinfer.layers.code.lambda_layer import function_of  # the compiler is slow to import

    try:
        return str(function_of(layer.config, writer))
    except Unreadable as reason:  # the chosen outputs do not need it
        return f"not read: {reason}"


def _show_profile(model: Model, case: Case) -> None:
    kernels = model._profile(case.structured(case.pool()[0]))
    total = sum(seconds for _, _, seconds in kernels)
    rows = [
        [microseconds(seconds), f"{seconds / (total or 1):.0%}", name, ", ".join(layers)]
        for name, layers, seconds in [*kernels, ("total", (), total)]
    ]
    _show(
        f"Kernels, timed on {case.describe_inputs()}",
        columns([["µs", "share", "kernel", "layers"], *rows], ">><<"),
    )


def _show_unsupported(path: Path, weights: Path | None, error: UnsupportedError) -> None:
    try:
        with open_model(path, weights) as saved:
            layers = list(saved.network.walk())[1:]
    except UnsupportedError:  # the refusal is of the file as a whole
        layers = []
    _show("Layers", _table([[layer.name, layer.class_name] for layer in layers], "<<"))
    _show("Unsupported", str(error))


def _table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    return columns(rows, alignments) if rows else "none"


def _show(title: str, body: str) -> None:
    print(f"{title}\n{indent(body, '  ')}\n")
