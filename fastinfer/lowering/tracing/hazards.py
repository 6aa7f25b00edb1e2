"""Refuses code whose trace would not do what the code does.

Python runs only while the trace is made. So its random numbers would be frozen, and a test of an open size,
which it sees as None, would be answered once for all sizes.
"""

from __future__ import annotations

import linecache
import re
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from types import FrameType
from typing import Any
from unittest.mock import patch

import numpy as np
import tensorflow as tf
from tensorflow.python.util import tf_stack

from fastinfer.formats.tensorflow.concrete import framework_folders
from fastinfer.formats.traces import Trace
from fastinfer.lowering.tracing.generators import random_states

_PLACE = re.compile(r'File "(.+)", line (\d+)')
_GENERATED = "__autograph_generated_file"
_COMPARISONS, _QUESTIONS = ("__eq__", "is_compatible_with"), ("is_fully_defined", "num_elements")
_STYLES = re.compile(r"\x1b\[\d+m")


class Hazard(Exception):
    """Why code cannot be traced. The caller adds the layer's name."""


def faithful(
    trace: Callable[[], Trace], differs_at_known_sizes: Callable[[], bool], code: Sequence[Any]
) -> Trace:
    """The result of `trace()`, once further traces have shown that it is sound.

    `code` holds the layers or the function that it runs.
    """
    reads = _OpenSizes(probes=False)
    with reads.watching():
        first = _explaining(trace)
    states = random_states(code)  # the first trace may have made Keras's seed generator, with a draw
    if _contents(_explaining(trace)) != _contents(first) or states != random_states(code):
        raise Hazard(
            "its code does something else each time, as with NumPy's or Python's random numbers. It is "
            "traced once, so every call would get the same ones. Use keras.random or tf.random instead"
        )
    differs_at_known_sizes = cache(differs_at_known_sizes)  # it traces again, and both tests may ask
    place = _branch_on_open_size(trace, first, differs_at_known_sizes) if reads.count else None
    if place is None and reads.through_keras and differs_at_known_sizes():
        place = reads.through_keras
    if place:
        raise Hazard(
            f"its code branches on a size that is open ({place}). Declare that size in the model's input, "
            "or compute with keras.ops.shape and keras.ops.cond"
        )
    return first


def _explaining(trace: Callable[[], Trace]) -> Trace:
    try:
        return trace()
    except Hazard:
        raise
    except Exception as error:  # the user's own code, whose traceback comes along
        place = "{}:{}".format(*found) if (found := _place_of(error)) else "in Keras or TensorFlow"
        hint = ""
        if "None" in _message(error):
            hint = " An open size is None in x.shape: take it from keras.ops.shape(x) or tf.shape(x)."
        raise Hazard(f"its code cannot be traced ({place}): {_message(error)}.{hint}") from error


def _message(error: Exception) -> str:
    """Without the frames and the arguments that Keras and AutoGraph add to it."""
    text = re.split(r"\n\s*(?:Call arguments|Arguments) received by", _STYLES.sub("", str(error)))[0]
    text = re.split(rf"Exception encountered when calling .*\n|\n\s+{type(error).__name__}: ", text)[-1]
    return f"{type(error).__name__}: {' '.join(text.split())[:400].rstrip('.')}"


def _place_of(error: Exception) -> tuple[str, int] | None:
    """The innermost line of the user's. For code that AutoGraph has rewritten, only the message has it."""
    places = [(frame.filename, frame.lineno or 0) for frame in traceback.extract_tb(error.__traceback__)]
    places += [(file, int(line)) for file, line in _PLACE.findall(str(error))]
    return next((x for x in reversed(places) if _is_users(x[0]) and _GENERATED not in x[0]), None)


def _is_users(file: str) -> bool:
    return not file.startswith(framework_folders())


def _contents(trace: Trace) -> Counter[Any]:
    """The operations and constants. The names and the order of nodes differ from one trace to the next."""
    nodes = [node for each in (trace.function, *trace.library.values()) for node in each.nodes.values()]
    values = [*(node.attributes.get("value") for node in nodes), *(x.value for x in trace.captures)]
    arrays = [x for x in values if isinstance(x, np.ndarray)]
    constants = [(*x.flat,) if x.dtype == object else x.tobytes() for x in arrays]
    return Counter([*(node.op for node in nodes), *constants])


def _branch_on_open_size(
    trace: Callable[[], Trace], first: Trace, differs_at_known_sizes: Callable[[], bool]
) -> str | None:
    """Traces again, with tests of open sizes answered the other way. Gives the line of one that matters."""
    sizes, is_guard = _OpenSizes(probes=True), False
    try:
        with sizes.watching():
            if _contents(trace()) == _contents(first):
                return None
    except Exception as error:  # harmless if the test only guards an error
        line = linecache.getline(*place) if (place := _place_of(error)) else ""
        is_guard = line.lstrip().startswith(("raise", "assert"))
    if sizes.tests and not is_guard:
        return sizes.tests[0]
    # No probe sees a test such as `is None`, nor what the code goes on to do with a real size.
    return sizes.reads[-1] if sizes.reads and differs_at_known_sizes() else None


class _OpenSizes:
    """Counts the open sizes that the user's code reads from shapes, and with `probes` gives it `_Probe`s."""

    def __init__(self, probes: bool) -> None:
        self.count, self.reads, self.tests = 0, list[str](), list[str]()  # the lists hold places
        self.through_keras: str | None = None  # where `keras.ops.shape` gave a tensor in place of an int
        self._probes, self._thread = probes, threading.get_ident()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as patches:
            for name in ("__getitem__", "__iter__", "as_list", *_COMPARISONS, *_QUESTIONS):
                patches.enter_context(patch.object(tf.TensorShape, name, self._method(name)))
            yield

    def _method(self, name: str) -> Callable[..., Any]:
        real = getattr(tf.TensorShape, name)

        def method(shape: Any, *args: Any) -> Any:
            result = real(shape, *args)
            if threading.get_ident() != self._thread:
                return result
            if not _is_called_by_user(caller := sys._getframe(1)):
                if name == "as_list" and None in result and _is_shape_for_user(caller):
                    self.through_keras = self.through_keras or _place_in_users_code()
                return result
            if name in _COMPARISONS:
                return self._compared(result) if _hangs_on_open_size(shape, *args) else result
            if name in _QUESTIONS:
                return (
                    result
                    if shape.rank is None or None not in shape.as_list()
                    else self._size(None) or result
                )
            if name == "__getitem__":
                return self._size(result)
            sizes = [self._size(size) for size in result]
            return sizes if name == "as_list" else iter(sizes)

        method.autograph_info__ = None  # type: ignore[attr-defined]
        return method

    def _size(self, size: Any) -> Any:
        self.count += size is None
        if size is not None or not self._probes:
            return size
        self.reads.append(_place_in_users_code())
        return _Probe(self.tests)

    def _compared(self, answer: bool) -> bool:
        self.count += 1
        self.tests += [_place_in_users_code()] if self._probes else []
        return answer != self._probes


def _hangs_on_open_size(shape: Any, other: Any) -> bool:
    """Whether two shapes differ only where one has an open size and the other a number."""
    theirs = other.dims and other.as_list() if isinstance(other, tf.TensorShape) else other
    if not isinstance(theirs, list | tuple) or shape.rank != len(theirs):
        return False
    pairs = zip(shape.as_list(), theirs, strict=True)
    unequal = [(a, b) for a, b in pairs if isinstance(b, int | None) and a != b]
    return bool(unequal) and all(None in pair for pair in unequal)


def _place_in_users_code() -> str:
    """TensorFlow's stack has the lines from before AutoGraph rewrote the code."""
    frame = next(x for x in reversed(list(tf_stack.extract_stack())) if _is_users(x.filename))
    return f"{frame.filename}:{frame.lineno}"


def _is_called_by_user(frame: FrameType | None) -> bool:
    while frame and (frame.f_code.co_name == "int_shape" or "autograph/impl" in frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and _is_users(frame.f_code.co_filename)


def _is_shape_for_user(frame: FrameType | None) -> bool:
    """Whether this is the frame of `keras.ops.shape`, and the user's code has called it."""
    if frame is None or frame.f_code.co_name != "shape":
        return False
    while frame and frame.f_code.co_name == "shape":
        frame = frame.f_back
    return _is_called_by_user(frame)


class _Probe:
    """An open size that notes where it is compared, and answers as None would not."""

    def __init__(self, tests: list[str]) -> None:
        self._tests = tests

    def _answer(self, other: Any, answer: bool) -> Any:
        if not isinstance(other, int | np.integer | _Probe) or not _is_called_by_user(sys._getframe(2)):
            return NotImplemented
        self._tests.append(_place_in_users_code())
        return answer

    def __eq__(self, other: Any) -> Any:
        return self._answer(other, not isinstance(other, _Probe))

    def __ne__(self, other: Any) -> Any:
        return self._answer(other, isinstance(other, _Probe))

    def __lt__(self, other: Any) -> Any:
        return self._answer(other, True)

    __le__ = __gt__ = __ge__ = __lt__
    __hash__ = object.__hash__
