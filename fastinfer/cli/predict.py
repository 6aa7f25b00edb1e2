"""Run a model on the rows of a file."""

import argparse
import codecs
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from fastinfer.api.model import Model
from fastinfer.cli.arguments import add_model, load_model, positive_int
from fastinfer.errors import InputError
from fastinfer.loading.input_specs import Rows
from fastinfer.loading.spec import Loaded
from fastinfer.runtime.batches import DEFAULT_BATCH_SIZE
from fastinfer.runtime.progress import Progress
from fastinfer.scoring.atomic import replacing
from fastinfer.scoring.parts import Part, Request, split_names
from fastinfer.scoring.results import output_names, predict_part, rows_in_a_part
from fastinfer.scoring.sources import FORMATS, format_of_name, read_parts, require_pyarrow
from fastinfer.scoring.writers import WRITERS, Scored


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("input", type=Path, metavar="INPUT", help="a file, or - for standard input")
    add("-o", "--output", type=Path, default=Path("-"), metavar="OUT", help="default: CSV on standard output")
    add("--input-format", choices=FORMATS, help="default: by content and name")
    add("--output-format", choices=FORMATS, help="default: by name")
    add("--batch-size", type=positive_int, default=DEFAULT_BATCH_SIZE, metavar="N", help="as in Keras")
    add("--threads", type=positive_int, metavar="N", help="default: all cores")

    add = parser.add_argument_group("columns").add_argument
    listing = "the model's input, by names or ranges FIRST:LAST. Repeat it for each input"
    add("--columns", action="append", default=[], metavar="[INPUT=]A,B", help=listing)
    add("--keep", action="extend", type=split_names, default=[], metavar="A,B", help="copied to the output")
    add("--missing", type=_number, metavar="X", help="the value of an empty cell, such as 0 or nan")

    add = parser.add_argument_group("text files, where these cannot be told from the content").add_argument
    add("--delimiter", type=_delimiter, metavar="C", help=r"between cells; \t for a tab")
    add("--decimal", choices=(".", ","), metavar="C", help="the decimal mark: . or ,")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--skip-rows", type=positive_int, default=0, metavar="N", help="rows above the table")
    add("--multiline", action="store_true", help="a quoted cell may hold lines that look like rows")
    add("--encoding", type=_encoding, metavar="NAME", help="default: UTF-8, or what a byte-order mark says")


def _number(text: str) -> float:
    """An integer keeps all its digits."""
    with suppress(ValueError):
        return int(text) if text.lstrip("-").isdecimal() and len(text) <= 20 else float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def _delimiter(text: str) -> str:
    text = text.replace(r"\t", "\t")
    if len(text) != 1 or not text.isascii() or text in '"\r\n':
        raise argparse.ArgumentTypeError(f"{text!r} is not one character that can part cells")
    return text


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name!r} is not a known encoding") from None
    return codecs.lookup(name).name


def run(options: argparse.Namespace) -> None:
    loaded = load_model(options, Rows(options.input, options.columns, options.keep), threads=options.threads)
    model = loaded.model
    write = WRITERS[_output_format(options, model)]
    request = Request(
        model.inputs,
        rows_in_a_part(model, options.batch_size),
        columns=options.columns,
        keep=options.keep,
        missing=options.missing,
        delimiter=options.delimiter,
        decimal=options.decimal,
        header=options.header,
        skip_rows=options.skip_rows,
        encoding=options.encoding,
        is_multiline=options.multiline,
    )
    with replacing(options.output) as file, read_parts(options.input, options.input_format, request) as parts:
        write(file, _scored(loaded, parts, options))


def _scored(loaded: Loaded, parts: Iterable[Part], options: argparse.Namespace) -> Iterator[Scored]:
    model = loaded.model
    names = output_names(model, options.keep)
    with Progress(None, "rows", verbose=str(options.output) != "-") as advance:
        for part in parts:
            loaded.require_exact(part.inputs)
            yield Scored(
                part.kept, dict(zip(names, predict_part(model, part, options.batch_size), strict=True))
            )
            advance(len(part.row_numbers))


def _output_format(options: argparse.Namespace, model: Model) -> str:
    output: Path = options.output
    kind = options.output_format or (format_of_name(output) if output.suffix else "csv")
    if kind is None:
        raise InputError(f"the name {str(output)!r} tells no format: pass --output-format")
    if kind == "npy" and len(model.outputs) > 1:
        raise InputError(f"the model has {len(model.outputs)} outputs, and a .npy file holds one: write .npz")
    if kind in ("npy", "npz") and options.keep:
        raise InputError("--keep needs a table as the output: CSV, TSV, JSON, JSON Lines or Parquet")
    if kind == "parquet":
        require_pyarrow()
    for source in filter(None, (options.model, options.weights, options.input)):
        if str(output) != "-" and output.is_file() and source.exists() and output.samefile(source):
            raise InputError(f"the output would replace {source}")
    return kind
