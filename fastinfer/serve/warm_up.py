"""Reads the recorded requests with which TensorFlow Serving warms up a version."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from fastinfer.errors import ModelFileError
from fastinfer.formats.tensorflow.sorted_table import checksum
from fastinfer.serve.messages import MESSAGES

FILE = "assets.extra/tf_serving_warmup_requests"

_MOST_RECORDS = 1000  # as in TensorFlow Serving


def requests_in(folder: Path) -> list[Any]:
    """Each PredictRequest. The records of other methods are passed over."""
    if not (file := folder / FILE).is_file():
        return []
    try:
        logs = [MESSAGES["PredictionLog"].FromString(record) for record in _records(file)]
    except DecodeError:
        raise ModelFileError(f"{file} holds a record that is no PredictionLog") from None
    return [entry.predict_log.request for entry in logs if entry.HasField("predict_log")]


def _records(file: Path) -> Iterator[bytes]:
    """In a TFRecord file, a length of 8 bytes and then the record each have a checksum of 4 after them."""
    data, at = file.read_bytes(), 0

    def take(size: int) -> bytes:
        nonlocal at
        part, stored, at = data[at : at + size], data[at + size : at + size + 4], at + size + 4
        if stored != checksum(part).to_bytes(4, "little"):
            raise ModelFileError(f"{file} is cut off, damaged or compressed")
        return part

    for _ in range(_MOST_RECORDS):
        if at < len(data):
            yield take(int.from_bytes(take(8), "little"))
    if at < len(data):
        raise ModelFileError(f"{file} has more than {_MOST_RECORDS} records")
