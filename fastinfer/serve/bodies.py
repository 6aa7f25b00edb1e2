"""Decompresses the bodies of requests within limits, and keeps large ones off the event loop."""

from __future__ import annotations

import asyncio
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from fastinfer.errors import InputError
from fastinfer.serve.documents import LARGE_BYTES
from fastinfer.serve.settings import Limits
from fastinfer.serve.status import Code, Refusal

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_READER = ThreadPoolExecutor(1, "requests")  # more would only share the GIL, and add up their memory

T = TypeVar("T")


def in_thread(work: Callable[..., T], *arguments: Any) -> asyncio.Future[T]:
    """Runs work on a large request, while the event loop goes on answering others."""
    return asyncio.get_running_loop().run_in_executor(_READER, work, *arguments)


def decoded_if_small(body: bytes, encoding: bytes | None, limits: Limits) -> bytes | None:
    if len(body) > LARGE_BYTES:
        return None
    return _decoded(body, encoding, min(LARGE_BYTES, limits.body_bytes)) if encoding else body


def decoded(body: bytes, encoding: bytes | None, limits: Limits) -> bytes:
    if (inflated := _decoded(body, encoding, limits.body_bytes) if encoding else body) is None:
        raise Refusal(Code.TOO_LARGE, f"the body has more than {limits.body_bytes} bytes")
    return inflated


def _decoded(body: bytes, encoding: bytes, most_bytes: int) -> bytes | None:
    if (name := encoding.decode("latin-1").strip().lower()) == "identity":
        return body
    if name not in ("gzip", "x-gzip", "deflate"):
        raise InputError(f"the Content-Encoding must be gzip or deflate, not {name}")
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
