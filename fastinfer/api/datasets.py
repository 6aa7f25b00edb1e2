"""Inputs that come batch by batch: generators, Keras's PyDataset, `tf.data` and PyTorch's DataLoader.

They are recognised by their members, so that none of those packages is imported.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fastinfer.errors import InputError
from fastinfer.graph.oracle import Array
from fastinfer.runtime.progress import Advance
from fastinfer.util.record import Record

_WORTH_A_THREAD = 5e-4  # seconds of computing; less is lost in handing the batch over


class Dataset(Record):
    batches: Iterable[Any]
    count: int | None  # if it is known

    def inputs(self) -> Iterator[Any]:
        """As in Keras, a tuple or list is `(x,)`, `(x, y)` or `(x, y, sample_weight)`."""
        for batch in self.batches:
            yield batch[0] if isinstance(batch, tuple | list) and 1 <= len(batch) <= 3 else batch


def as_dataset(x: Any, steps: int | None) -> Dataset | None:
    """The first `steps` batches of `x`, or None if it is no dataset."""
    kind = type(x)
    if hasattr(kind, "on_epoch_end") and hasattr(kind, "__getitem__"):
        count = x.num_batches if hasattr(kind, "num_batches") else len(x)
        count = min(filter(None, (count, steps)), default=count)
        is_endless, batches = count is None, _epoch(x, count)
    elif hasattr(kind, "element_spec"):
        size = int(x.cardinality()) if hasattr(x, "cardinality") else -2  # -1 is endless, and -2 unknown
        is_endless, batches = size == -1, itertools.islice(x, steps)
        count = min(size, steps or size) if size >= 0 else steps
    elif hasattr(kind, "__next__") or any(each.__name__ == "DataLoader" for each in kind.__mro__):
        is_endless, batches, count = False, itertools.islice(x, steps), steps
    else:
        return None
    if is_endless and steps is None:
        raise InputError("this dataset never ends: pass steps, the number of batches to take")
    return Dataset(batches, count)


def _epoch(dataset: Any, count: int | None) -> Iterator[Any]:
    if hasattr(dataset, "on_epoch_begin"):
        dataset.on_epoch_begin()
    yield from (dataset[i] for i in range(count or 0))
    dataset.on_epoch_end()


def overlapped(
    compute: Callable[[list[Array], Advance], list[Array]], batches: Iterable[list[Array]]
) -> Iterator[list[Array]]:
    """`compute` of each batch in turn, while the next is fetched.

    It is the computing that moves to another thread: a generator may hold things that work only in
    the caller's, such as a database connection.
    """
    from concurrent.futures import Future, ThreadPoolExecutor

    abandoned, seconds = threading.Event(), 0.0

    def stop_if_abandoned(count: int) -> None:
        if abandoned.is_set():
            raise InterruptedError

    def timed(arrays: list[Array]) -> list[Array]:
        nonlocal seconds
        started = time.perf_counter()
        results = compute(arrays, stop_if_abandoned)
        seconds = time.perf_counter() - started
        return results

    with ThreadPoolExecutor(1, "fastinfer") as worker:
        pending: Future[list[Array]] | None = None
        try:
            for arrays in batches:
                if pending is not None:
                    yield pending.result()
                    pending = None
                if seconds < _WORTH_A_THREAD:
                    yield timed(arrays)
                else:  # copies, because a generator may fill the same array again
                    pending = worker.submit(timed, [x.copy() for x in arrays])
            if pending is not None:
                yield pending.result()
        finally:
            abandoned.set()
