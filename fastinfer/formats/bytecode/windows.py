"""Keras on Windows turned every byte 0x5c of a function's code into 0x2f, to change the slashes of a path.

So a 0x2f may have been either. Code is read once for each way of restoring the bytes that matter.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from fastinfer.formats.writer import Writer

SLASH, BACKSLASH = 0x2F, 0x5C


def is_intact(file_name: str, writer: Writer) -> bool:
    """Whether code without a backslash is known not to have had any, by the path of its source."""
    if writer.takes_usual_reading:
        return True
    if writer.saves_bytecode_intact:  # only builds from before its release changed the code
        return not re.match("[A-Za-z]:/|//", file_name)
    return bool(re.match("/[^/]", file_name))  # Windows starts a full path with a drive, or two slashes


class Restoring:
    """One way to restore bytes. This one leaves them as they are, unless it is given choices."""

    def __init__(self, choices: tuple[bool, ...] = ()) -> None:
        self.choices = choices  # for the slashes in the order of reading: whether each was a backslash
        self.count = 0

    def __call__(self, data: bytes) -> bytes:
        return bytes(map(self._byte, data)) if SLASH in data else data

    def _byte(self, byte: int) -> int:
        if byte != SLASH:
            return byte
        self.count += 1
        return BACKSLASH if self.count <= len(self.choices) and self.choices[self.count - 1] else SLASH


def every_restoring() -> Iterator[Restoring]:
    """Read with each before asking for the next: it branches only on the slashes that were reached."""
    pending = [Restoring()]
    while pending:
        yield (tried := pending.pop())
        left_alone = tried.count - len(tried.choices)
        pending += [Restoring((*tried.choices, *[False] * i, True)) for i in range(left_alone)]
