"""Reads Parquet files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastinfer.errors import InputError
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table

_MANY_COLUMNS, _ROWS_FOR_MANY = 1000, 256  # each column costs some microseconds in every part


def read(path: Path, request: Request) -> Iterator[Table]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            schema, first = file.schema_arrow, 1
            # pandas stores its index as a column, which is no feature unless it is asked for.
            index = (schema.pandas_metadata or {}).get("index_columns", [])
            used = [
                i for i, x in enumerate(schema.names) if x not in index or x.casefold() in request.names()
            ]
            rows = request.rows * (
                math.ceil(_ROWS_FOR_MANY / request.rows) if len(used) > _MANY_COLUMNS else 1
            )
            for batch in (each.select(used) for each in _batches(file, rows)):
                yield Table(batch.schema.names, batch.columns, np.arange(first, first + len(batch)))
                first += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"the input is no readable Parquet file: {error}") from None


def _batches(file: pq.ParquetFile, rows: int) -> Iterator[pa.RecordBatch]:
    """Yields batches of exactly `rows`, across row groups. The last may be short, and an only one empty."""
    waiting = None
    for batch in file.iter_batches(rows, use_threads=False):
        waiting = pa.concat_batches([waiting, batch]) if waiting else batch
        if len(waiting) >= rows:
            yield waiting[:rows]
            waiting = waiting[rows:]
    if waiting is None or len(waiting):
        yield waiting or pa.RecordBatch.from_pylist([], file.schema_arrow)
