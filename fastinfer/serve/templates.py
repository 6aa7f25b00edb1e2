"""Remembers where the numbers lie in a gRPC request and in its reply.

A client's next request mostly differs only there. It is then answered without a protocol buffer being parsed
or built, which would cost twenty times as much as a small model.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array


@dataclass(frozen=True, slots=True)
class Template:
    """A message that holds the bytes of some arrays."""

    fixed: list[tuple[int, bytes]]  # all else, by offset
    spans: list[tuple[tuple[int, ...], np.dtype[Any], slice]]  # of each array
    order: list[int]  # of the arrays in the message

    @staticmethod
    def of(message: bytes, arrays: list[Array]) -> Template | None:
        """None unless the bytes of each array are in just one place."""
        spans = []
        for x in arrays:
            start = message.find(raw := x.tobytes()) if x.dtype.kind in "fiu" else -1
            if start < 0 or start != message.rfind(raw):
                return None
            spans.append((x.shape, x.dtype, slice(start, start + len(raw))))
        order = sorted(range(len(spans)), key=lambda i: spans[i][2].start)
        edges = [0, *(at for i in order for at in (spans[i][2].start, spans[i][2].stop)), len(message)]
        if any(a > b for a, b in pairwise(edges)):
            return None
        return Template(
            [(a, message[a:b]) for a, b in zip(edges[::2], edges[1::2], strict=True)], spans, order
        )

    def read(self, message: bytes) -> list[Array] | None:
        """The arrays in a message of the same length, or None if it differs elsewhere."""
        for start, text in self.fixed:
            if not message.startswith(text, start):
                return None
        return [np.ndarray(shape, dtype, message[span]) for shape, dtype, span in self.spans]

    def write(self, arrays: list[Array]) -> bytes | None:
        """The message with other arrays, or None if their shapes differ."""
        parts = [self.fixed[0][1]]
        for place, i in enumerate(self.order, 1):
            if arrays[i].shape != self.spans[i][0]:
                return None
            parts += arrays[i].tobytes(), self.fixed[place][1]
        return b"".join(parts)


def of_request(message: bytes, arrays: list[Array], read: Callable[[bytes], list[Array]]) -> Template | None:
    """The bytes may have been found by chance, so `read` must confirm them with every bit flipped."""
    if template := Template.of(message, arrays):
        flipped = [_like(x, (~np.frombuffer(x.tobytes(), "uint8")).tobytes()) for x in arrays]
        with suppress(InputError):
            again = read(template.write(flipped) or b"")
            if [(x.shape, x.tobytes()) for x in again] == [(x.shape, x.tobytes()) for x in flipped]:
                return template
    return None


def of_reply(results: list[Array], write: Callable[[list[Array]], bytes]) -> Template | None:
    """Only for float32 and float64, which every protocol writes as they lie in memory."""
    if any(y.dtype.name not in ("float32", "float64") for y in results):
        return None
    marks = [_like(y, os.urandom(y.nbytes)) for y in results]
    return Template.of(write(marks), marks)


def _like(x: Array, data: bytes) -> Array:
    return np.ndarray(x.shape, x.dtype, data)
