"""Receives the bodies of HTTP requests, within limits."""

from __future__ import annotations

import zlib
from typing import Any

from fastinfer.errors import InputError
from fastinfer.serve.settings import Limits
from fastinfer.serve.status import Code, Refusal

SMALL_BYTES = 64 << 10  # such a body may be awaited whole, without being counted
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class Receiver:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._arriving = limits, 0

    async def receive(self, protocol: Any, stated_bytes: int, has_trailers: bool) -> bytes:
        """`stated_bytes` is negative for a body in chunks."""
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

    def decoded(self, body: bytes, encoding: str) -> bytes:
        if encoding.lower() == "identity":
            return body
        if encoding.lower() not in ("gzip", "x-gzip", "deflate"):
            raise InputError(f"the Content-Encoding must be gzip or deflate, not {encoding}")
        inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
        try:
            inflated = inflater.decompress(body, self._limits.body_bytes + 1)
        except zlib.error as error:
            raise InputError(f"the body cannot be decompressed: {error}") from None
        self._require_room(len(inflated))
        if not inflater.eof or inflater.unused_data:
            raise InputError("the body must be one whole compressed stream")
        return inflated

    def _require_room(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refusal(Code.TOO_LARGE, f"the body has more than {self._limits.body_bytes} bytes")
        if self._arriving > self._limits.held_bytes:
            raise Refusal(Code.OVERLOADED, "too many large requests are arriving: try again later")
