"""Show a model's inputs, outputs and layers, what was fused, and what is unsupported."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING

from fastinfer.cli.arguments import add_model, load_model, model_spec, positive_int
from fastinfer.compare.case import Case
from fastinfer.compare.text import columns, microseconds
from fastinfer.errors import FastInferError, InputError, UnsupportedError
from fastinfer.formats import Layer, Writer, open_model
from fastinfer.formats.bytecode import Unreadable
from fastinfer.loading.messages import for_a_command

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
        loaded = load_model(options)
    except UnsupportedError as error:
        _show_unsupported(options.model, options.weights, error)
        raise UnsupportedError(
            f"{options.model} cannot be run, for the reasons under 'Unsupported'"
        ) from error

    model = loaded.model
    for title, ports in (("Inputs", model.inputs), ("Outputs", model.outputs)):
        _show(title, columns([[port.name, port.dtype, str(port.shape)] for port in ports], "<<<"))
    model.summary()
    print()
    saved = model._built.saved
    lambdas = [x for x in saved.network.walk() if x.class_name == "Lambda" and x not in saved.code.layers]
    if rows := [[x.name, _as_read(x, saved.writer)] for x in lambdas]:
        _show("Lambda layers, as read", columns(rows, "<<"))
    if options.profile:
        _show_profile(model, Case.of_loaded(model_spec(options), loaded, options.batch or 1))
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
    except FastInferError:  # the refusal is of the file as a whole, or it has no Keras layers
        layers = []
    _show("Layers", _table([[layer.name, layer.class_name] for layer in layers], "<<"))
    _show("Unsupported", for_a_command(error))


def _table(rows: Sequence[Sequence[str]], alignments: str) -> str:
    return columns(rows, alignments) if rows else "none"


def _show(title: str, body: str) -> None:
    print(f"{title}\n{indent(body, '  ')}\n")
