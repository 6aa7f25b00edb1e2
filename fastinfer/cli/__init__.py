"""The `fastinfer` command. Each subcommand is a module with a docstring, `add_arguments` and `run`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from fastinfer import __version__
from fastinfer.cli import bench, export, inspect, predict, serve, verify
from fastinfer.errors import FastInferError
from fastinfer.loading.messages import for_a_command

_COMMANDS = {
    "predict": predict,
    "inspect": inspect,
    "verify": verify,
    "bench": bench,
    "serve": serve,
    "export": export,
}

# As a shell reports a process that the signal ended.
_INTERRUPTED = 130
_BROKEN_PIPE = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def _parser() -> argparse.ArgumentParser:
    # An abbreviation that works today would break when a later flag shares it.
    parser = _Parser("fastinfer", description="Run Keras models without TensorFlow.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"fastinfer {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in _COMMANDS.items():
        about = module.__doc__
        module.add_arguments(commands.add_parser(name, help=about, description=about, allow_abbrev=False))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a code page may lack the letters of a name
    options = _parser().parse_args(argv)
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that drafts are removed
    try:
        _COMMANDS[options.command].run(options)
        sys.stdout.flush()
    except BrokenPipeError:  # the reader has seen enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (FastInferError, OSError, MemoryError) as error:
        print(f"fastinfer {options.command}: {_one_line(error)}", file=sys.stderr)
        return 1
    return 0


def _one_line(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    text = for_a_command(error)
    heading, *items = [line.strip() for line in text.splitlines()] or [type(error).__name__]
    return f"{heading} {'; '.join(items)}".strip()
