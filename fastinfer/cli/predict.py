"""Run a model on the rows of a file, or on images."""

import argparse
import codecs
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, suppress
from importlib.util import find_spec
from pathlib import Path

from fastinfer.api.model import Model
from fastinfer.cli.arguments import add_model, load_model, positive_int
from fastinfer.cli.images import decoding, files, scaling
from fastinfer.cli.labels import Ranking
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.loading.input_specs import Rows
from fastinfer.loading.spec import Loaded
from fastinfer.runtime.batches import DEFAULT_BATCH_SIZE
from fastinfer.runtime.cores import usable_cores
from fastinfer.runtime.progress import Progress
from fastinfer.scoring.atomic import replacing
from fastinfer.scoring.parts import Part, Request, split_names
from fastinfer.scoring.results import output_names, predict_part, rows_in_a_part
from fastinfer.scoring.sources import FORMATS, format_of_name, read_parts, require_pyarrow
from fastinfer.scoring.writers import WRITERS, Scored

_FOR_IMAGES = ("scale", "interpolation", "image_size")
_FOR_ROWS = (
    "columns",
    "keep",
    "missing",
    "delimiter",
    "decimal",
    "header",
    "skip_rows",
    "multiline",
    "encoding",
)
_IMAGES_IN_A_PART = 32  # few, so that the model starts soon


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    inputs = "a file of rows, or - for standard input; or images, folders of them and patterns"
    add("inputs", nargs="+", type=Path, metavar="INPUT", help=inputs)
    add("-o", "--output", type=Path, default=Path("-"), metavar="OUT", help="default: CSV on standard output")
    add("--input-format", choices=FORMATS, help="default: by content and name")
    add("--output-format", choices=FORMATS, help="default: by name")
    add("--batch-size", type=positive_int, default=DEFAULT_BATCH_SIZE, metavar="N", help="as in Keras")
    add("--threads", type=positive_int, metavar="N", help="default: all cores")

    add = parser.add_argument_group("classes").add_argument
    add("--labels", type=Path, metavar="FILE", help="their names, one in each line or as JSON")
    add("--top", type=positive_int, metavar="K", help="give the K likeliest instead of all scores")

    add = parser.add_argument_group("images").add_argument
    add("--scale", choices=scaling.SCALES, help="of the pixels, as in training. tf is -1 to 1")
    add("--interpolation", choices=decoding.INTERPOLATIONS, help="default: nearest")
    add("--image-size", type=_size, metavar="HEIGHTxWIDTH", help="if the model's input does not say")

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


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.lower().partition("x")
    return positive_int(height), positive_int(width or height)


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
    images = (
        files.find(options.inputs) if not options.input_format and files.are_images(options.inputs) else []
    )
    if not images and len(options.inputs) > 1:
        raise InputError("only images can be several inputs")
    for name in _FOR_ROWS if images else _FOR_IMAGES:
        if getattr(options, name):
            raise InputError(f"--{name.replace('_', '-')} is for {'files of rows' if images else 'images'}")
    rows = None if images else Rows(options.inputs[0], options.columns, options.keep)
    loaded = load_model(options, rows, threads=options.threads)
    model = loaded.model
    ranking = Ranking.of(model, options.labels, options.top or 1) if options.labels or options.top else None
    write = WRITERS[_output_format(options, model)]
    reader = _image_parts(images, model, options) if images else _row_parts(model, options)
    with replacing(options.output, holds_streams=bool(images)) as file, reader as parts:
        is_shown = bool(images) or str(options.output) != "-"  # a bar would mix with the results
        progress = Progress(len(images) or None, "images" if images else "rows", is_shown)
        scored = _scored(loaded, parts, options.batch_size, progress)
        write(file, map(ranking.applied, scored) if ranking else scored)


def _image_parts(
    names: list[str], model: Model, options: argparse.Namespace
) -> AbstractContextManager[Iterable[Part]]:
    if find_spec("PIL") is None:
        raise UnsupportedError("images need Pillow: pip install 'fastinfer[images]'")
    frame = decoding.Frame.of(model.inputs, options.image_size)
    scale = scaling.choose(options.scale, model, frame)

    def read(name: str) -> Array:
        return frame.row(scale(decoding.decode(name, frame, options.interpolation or "nearest")))

    rows = options.batch_size
    if model._built.rows_are_independent:  # at its own size, one photo may be large
        rows = min(_IMAGES_IN_A_PART, 8 * rows_in_a_part(model, rows)) if frame.size else 1
    return closing(decoding.parts_of(names, read, rows, options.threads or usable_cores()))


def _row_parts(model: Model, options: argparse.Namespace) -> AbstractContextManager[Iterable[Part]]:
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
    return read_parts(options.inputs[0], options.input_format, request)


def _scored(loaded: Loaded, parts: Iterable[Part], batch_size: int, progress: Progress) -> Iterator[Scored]:
    with progress as advance:
        for part in parts:
            loaded.require_exact(part.inputs)
            names, results = (
                output_names(loaded.model, part.kept),
                predict_part(loaded.model, part, batch_size),
            )
            yield Scored(part.kept, dict(zip(names, results, strict=True)))
            advance(len(part.row_numbers))


def _output_format(options: argparse.Namespace, model: Model) -> str:
    output: Path = options.output
    kind = options.output_format or (format_of_name(output) if output.suffix else "csv")
    if kind is None:
        raise InputError(f"the name {str(output)!r} tells no format: pass --output-format")
    if kind == "npy" and len(model.outputs) > 1:
        raise InputError(f"the model has {len(model.outputs)} outputs, and a .npy file holds one: write .npz")
    if kind in ("npy", "npz") and (options.keep or options.labels or options.top):
        raise InputError("--keep, --labels and --top need a table as the output: CSV, JSON or Parquet")
    if kind == "parquet":
        require_pyarrow()
    for source in filter(None, (options.model, options.weights, options.labels, *options.inputs)):
        if str(output) != "-" and output.is_file() and source.exists() and output.samefile(source):
            raise InputError(f"the output would replace {source}")
    return kind
