"""Score Dask arrays, Dask DataFrames and folders of Parquet files. It needs the extra `fastinfer[dask]`.

The pickled model is one node of Dask's graph. So each worker fetches it once, and the scheduler can hand it
out again when a worker is lost.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from fastinfer import pickling
from fastinfer.api.arguments import holds_numbers, match_inputs
from fastinfer.api.foreign_arrays import as_array
from fastinfer.api.model import Model
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph.oracle import Array
from fastinfer.lowering.feeds import Port
from fastinfer.scoring.parts import row_size
from fastinfer.scoring.results import flat_columns, output_names
from fastinfer.util.nest import flatten, map_structure

try:
    import dask
    import dask.array as da
    import dask.dataframe as dd
    import pandas as pd
    import pyarrow as pa
except ImportError as error:
    raise ImportError("fastinfer.dask needs Dask: pip install 'fastinfer[dask]'") from error

__all__ = ["predict", "predict_parquet"]

Columns = Sequence[str] | Mapping[str, Sequence[str]] | None

_MODELS_KEPT = 4  # compiled, in each worker
_compiling = threading.Lock()


def predict(model: Model, data: Any, *, columns: Columns = None, keep: Sequence[str] = ()) -> Any:
    """The model's results as a lazy Dask collection, with the rows of `data` in their order.

    data: a Dask DataFrame, which gives a DataFrame with the same index and a column for each output value.
        Or Dask arrays, in the structure that `model.predict` takes, which give what it returns.
    columns: of a DataFrame: the model's input, or a dict of them by input name. By default, the columns
        that are named like the inputs, or else all that are not kept.
    keep: columns to copy to the result.
    """
    if model._unbuilt is not None and not isinstance(data, dd.DataFrame):  # this is its first call
        model._pipeline_for(map_structure(_no_rows, data))
    if not model._built.rows_are_independent:
        raise UnsupportedError("this model's result for a row depends on other rows, so they cannot be split")
    if isinstance(data, dd.DataFrame):
        return _predict_frame(model, data, columns, _names(keep))
    if columns is not None or keep:
        raise InputError("columns and keep are for a Dask DataFrame")
    return _predict_arrays(model, data)


def predict_parquet(
    model: Model,
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    columns: Columns = None,
    keep: Sequence[str] = (),
) -> None:
    """Score the Parquet files at `source` now, into a new or empty folder that all workers can reach."""
    import fsspec

    files, folder = fsspec.core.url_to_fs(os.fspath(destination))
    if files.exists(folder) and files.ls(folder):
        raise InputError(f"{os.fspath(destination)} is not empty, and its files would mix with the results")
    # As NumPy's integers, a column with a null would turn into floats, and its ids would lose digits.
    nullable = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}
    frame = dd.read_parquet(os.fspath(source), arrow_to_pandas={"types_mapper": nullable.get})
    scored = predict(model, frame, columns=columns, keep=keep)
    scored.to_parquet(os.fspath(destination), write_index=scored.index.name is not None)


@dataclass(frozen=True)
class _Pickled:
    """A pickled model, which each worker fetches and compiles once."""

    digest: str
    data: bytes = field(compare=False, repr=False)

    @staticmethod
    def node_for(model: Model) -> Any:
        contents = pickling.contents_of(model)
        if (options := contents["options"])["device"] == "cpu":
            options["threads"] = options["threads"] or 1  # Dask has a task on each core
        pickled = pickle.dumps((pickling.VERSION, contents))
        digest = hashlib.sha256(pickled).hexdigest()
        return dask.delayed(_Pickled(digest, pickled), name=f"fastinfer-model-{digest}", traverse=False)

    def predict(self, inputs: list[Array]) -> list[Array]:
        with _compiling:
            model = _unpickled(self)
        return flatten(model.predict(inputs, verbose=0))


@lru_cache(_MODELS_KEPT)
def _unpickled(pickled: _Pickled) -> Model:
    return pickling.restore(*pickle.loads(pickled.data))


def _no_rows(x: Any) -> Array:
    if not isinstance(x, da.Array):
        raise InputError(f"expected a Dask DataFrame or Dask arrays, not {type(x).__name__}")
    return np.zeros((0, *x.shape[1:]), x.dtype)


def _predict_arrays(model: Model, data: Any) -> Any:
    arrays = match_inputs(model._built.lowered.inputs, data)
    examples = flatten(model.predict([_no_rows(x) for x in arrays]))
    rows = arrays[0].chunks[0]
    if len(arrays) > 1 and len({x.shape[0] for x in arrays}) > 1:
        raise InputError(f"the inputs must have one known number of rows, not {[x.shape[0] for x in arrays]}")
    blocks = [x.rechunk((rows, *x.shape[1:])).to_delayed().ravel() for x in arrays]
    pickled = _Pickled.node_for(model)
    results = [dask.delayed(_Pickled.predict)(pickled, list(inputs)) for inputs in zip(*blocks, strict=True)]
    outputs = [
        da.concatenate(
            [
                da.from_delayed(y[i], (n, *like.shape[1:]), like.dtype)
                for y, n in zip(results, rows, strict=True)
            ]
        )
        for i, like in enumerate(examples)
    ]
    return model._built.structured(outputs)


def _predict_frame(model: Model, frame: Any, columns: Columns, keep: list[str]) -> Any:
    chosen = _columns_of_inputs(model, list(frame.columns), columns, keep)
    needed = list(dict.fromkeys([*keep, *(name for names in chosen for name in names)]))
    if missing := [name for name in needed if name not in frame.columns]:
        raise InputError(f"the DataFrame lacks the columns {missing}")
    task = _FrameTask(chosen, model.inputs, keep, output_names(model, keep))
    for port, names in zip(model.inputs, chosen, strict=True):
        known = row_size(port)
        if len(names) != known and (port.shape[1:].count(None) != 1 or len(names) % known):
            raise InputError(f"input {port.name!r} has the shape {port.shape}, but gets {len(names)} columns")
    frame = frame[needed]
    empty = frame._meta
    if model._unbuilt is not None:  # a subclassed model takes the dtypes of the columns
        inputs = iter(task.inputs(empty))
        model._pipeline_for(map_structure(lambda _: next(inputs), model._built.lowered.inputs))
        return predict(model, frame, columns=dict(zip(model.input_names, chosen, strict=True)), keep=keep)
    meta = task.table(empty, flatten(model.predict(task.inputs(empty))))
    return frame.map_partitions(_predict_partition, _Pickled.node_for(model), task, meta=meta)


def _columns_of_inputs(
    model: Model, present: list[str], columns: Columns, keep: list[str]
) -> list[list[str]]:
    names = model.input_names
    if isinstance(columns, Mapping) and (unknown := [key for key in columns if key not in names]):
        raise InputError(f"columns has the keys {unknown}, but the model's inputs are {names}")
    if isinstance(columns, Mapping) or (columns is None and set(names) <= set(present)):
        return [_names((columns or {}).get(name, name)) for name in names]
    if len(names) > 1:
        raise InputError(f"the model has the inputs {names}: give columns as a dict with these keys")
    return [[name for name in present if name not in keep] if columns is None else _names(columns)]


def _names(names: Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@dataclass(frozen=True)
class _FrameTask:
    columns: list[list[str]]  # of each input
    ports: list[Port]
    keep: list[str]
    output_names: list[str]

    def inputs(self, frame: Any) -> list[Array]:
        arrays = []
        for names, port in zip(self.columns, self.ports, strict=True):
            if "int" in port.dtype:  # one at a time, or a column of floats would round the ids in the others
                flat = np.stack([_integers(frame[name], port) for name in names], axis=1)
            else:
                flat = as_array(str(names[0]), frame[names])
            open_size = len(names) // row_size(port)
            arrays.append(flat.reshape(len(frame), *(size or open_size for size in port.shape[1:])))
        return arrays

    def table(self, frame: Any, results: list[Array]) -> Any:
        columns = {name: frame[name].array for name in self.keep}
        for name, y in zip(self.output_names, results, strict=True):
            flat = flat_columns(name, y)
            if taken := sorted(flat.keys() & columns.keys()):
                raise InputError(f"the results would replace the columns {taken}: rename those")
            columns |= flat
        return pd.DataFrame(columns, index=frame.index)


def _integers(column: Any, port: Port) -> Array:
    if column.isna().any():
        raise InputError(f"input {port.name!r} takes integers, but column {column.name!r} has missing values")
    values, limits = as_array(port.name, column.infer_objects().to_numpy()), np.iinfo(port.dtype)
    if len(values) and not (
        holds_numbers(values) and limits.min <= values.min().item() <= values.max().item() <= limits.max
    ):
        raise InputError(f"input {port.name!r}: column {column.name!r} holds values that are no {port.dtype}")
    return values.astype(port.dtype)


def _predict_partition(frame: Any, pickled: _Pickled, task: _FrameTask) -> Any:
    return task.table(frame, pickled.predict(task.inputs(frame)))
