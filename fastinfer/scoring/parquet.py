"""Reads Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fastinfer.errors import InputError
from fastinfer.scoring.parts import Request
from fastinfer.scoring.table import Table, regrouped


def read(path: Path, request: Request) -> Iterator[Table]:
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            yield from regrouped(_tables(file, request), request.rows)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"the input is no readable Parquet file: {error}") from None


def _tables(file: pq.ParquetFile, request: Request) -> Iterator[Table]:
    schema, first = file.schema_arrow, 1
    index = (schema.pandas_metadata or {}).get("index_columns", [])  # pandas stores its index as a column
    named = [*request.keep, *(name for names in request.chosen_columns().values() for name in names)]
    names = [name for name in schema.names if name not in index or name in named]
    yield Table(names, [pa.array([], schema.field(name).type) for name in names], np.arange(0))
    for batch in file.iter_batches(request.rows, columns=names, use_threads=False):
        yield Table(names, batch.columns, np.arange(first, first + len(batch)))
        first += len(batch)
