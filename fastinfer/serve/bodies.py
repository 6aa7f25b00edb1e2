"""Receives the bodies of HTTP requests, within limits."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from fastinfer.errors import InputError
from fastinfer.serve.documents import LARGE_BYTES
from fastinfer.serve.settings import Limits
from fastinfer.serve.status import Code, Refusal

SMALL_BYTES = 64 << 10  # such a body may be awaited whole, without being counted
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_READER = ThreadPoolExecutor(1, "requests")  # more would only share the GIL, and add up their memory

T = TypeVar("T")


def in_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Runs work on a large request, while the event loop goes on answering others."""
    return asyncio.get_running_loop().run_in_executor(_READER, work, *arguments)


class Receiver:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._arriving = limits, 0

    async def receive(self, protocol: Any, stated_bytes: int, has_trailers: bool) -> bytes:
        """Reads a whole body. `stated_bytes` is its Content-Length, or negative if it is chunked."""
        self._require_room(stated_bytes)
        chunks, size = [], 0
        try:
            async for chunk in protocol:
                chunks.append(chunk)
                size += len(chunk)
                self._arriving += len(chunk)
                self._require_room(size)
        finally:
            self._arriving -= size
        # Granian raises no error here. It gives an empty chunk for the end, and one more for a break or for
        # trailers. Awaiting the body whole would raise one, but has no limit on its size.
        if size < stated_bytes:
            raise InputError("the body is cut off")
        if stated_bytes < 0 and chunks[-2:] == [b"", b""] and not has_trailers:
            raise InputError("the body is cut off, or has trailers that no Trailer header announces")
        return b"".join(chunks)

    @contextmanager
    def holding(self, body: bytes) -> Iterator[None]:
        """Counts a body that waits to be read as one that is still arriving."""
        self._arriving += len(body)
        try:
            self._require_room(len(body))
            yield
        finally:
            self._arriving -= len(body)

    def decoded_if_small(self, body: bytes, encoding: str | None) -> bytes | None:
        if len(body) > LARGE_BYTES:
            return None
        return self._decoded(body, encoding, min(LARGE_BYTES, self._limits.body_bytes)) if encoding else body

    def decoded(self, body: bytes, encoding: str | None) -> bytes:
        if (inflated := self._decoded(body, encoding or "identity", self._limits.body_bytes)) is None:
            raise Refusal(Code.TOO_LARGE, f"the body has more than {self._limits.body_bytes} bytes")
        return inflated

    def _decoded(self, body: bytes, encoding: str, most_bytes: int) -> bytes | None:
        if encoding.lower() == "identity":
            return body
        if encoding.lower() not in ("gzip", "x-gzip", "deflate"):
            raise InputError(f"the Content-Encoding must be gzip or deflate, not {encoding}")
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            inflated = inflater.decompress(body, most_bytes + 1)
        except zlib.error as error:
            raise InputError(f"the body cannot be decompressed: {error}") from None
        if len(inflated) > most_bytes:
            return None
        if not inflater.eof or inflater.unused_data:
            raise InputError("the body must be one whole compressed stream")
        return inflated

    def _require_room(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(Code.TOO_LARGE, f"the body has more than {self._limits.body_bytes} bytes")
        if self._arriving > self._limits.held_bytes:
            raise Refusal(Code.OVERLOADED, "too many large requests are arriving: try again later")
