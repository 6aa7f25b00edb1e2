"""The errors of requests, in terms that HTTP and gRPC share."""

from __future__ import annotations

import logging
from enum import Enum

from fastinfer.errors import InputError

log = logging.getLogger("fastinfer.serve")

_LONGEST_MESSAGE = 1000  # bytes. It may quote the client, and gRPC carries it in a header


class Code(Enum):
    """A kind of failure, with its HTTP status and the name of its gRPC status."""

    INVALID = 400, "INVALID_ARGUMENT"
    PRECONDITION = 400, "FAILED_PRECONDITION"
    NOT_FOUND = 404, "NOT_FOUND"
    TOO_SLOW = 408, "DEADLINE_EXCEEDED"
    TOO_LARGE = 413, "RESOURCE_EXHAUSTED"
    LONG_HEADERS = 431, "RESOURCE_EXHAUSTED"
    CANCELLED = 499, "CANCELLED"
    INTERNAL = 500, "INTERNAL"
    UNIMPLEMENTED = 501, "UNIMPLEMENTED"
    OVERLOADED = 503, "UNAVAILABLE"
    TIMED_OUT = 504, "DEADLINE_EXCEEDED"

    def __init__(self, http: int, grpc: str) -> None:
        self.http, self.grpc = http, grpc


class Refusal(InputError):
    def __init__(self, code: Code, message: str) -> None:
        super().__init__(message.encode(errors="replace")[:_LONGEST_MESSAGE].decode(errors="ignore"))
        self.code = code


def as_refusal(error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, InputError):
        return Refusal(Code.INVALID, str(error))
    if isinstance(error, MemoryError):
        return Refusal(Code.TOO_LARGE, "the request needs more memory than the server has")
    log.error("A request failed", exc_info=error)
    return Refusal(Code.INTERNAL, "the request failed; the server's log has the cause")


def start_logging() -> None:
    if not log.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s [%(process)d] %(message)s"))
        log.addHandler(handler)
        log.setLevel(logging.INFO)
        log.propagate = False
