"""Runs a slow model off the event loop. Requests that wait meanwhile go through it together."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fastinfer.graph.oracle import Array
from fastinfer.serve.settings import Settings
from fastinfer.serve.status import Code, Refusal

Run = Callable[[list[Array]], list[Array]]

_BATCH_SECONDS = 0.05  # a longer batch would gain nothing, and delay its first request
_LEARNING_RATE = 0.2
_WORD_BYTES = 8


def elements_in(arrays: list[Array]) -> int:
    """The size of a request in elements, by which the time of its call is estimated."""
    return sum(x.size for x in arrays) + _text_bytes(arrays) // _WORD_BYTES


def _text_bytes(arrays: list[Array]) -> int:
    return sum(sum(map(len, x.flat)) for x in arrays if x.dtype.hasobject)


@dataclass(eq=False)
class _Job:
    arrays: list[Array]
    future: asyncio.Future[list[Array]]

    def __post_init__(self) -> None:
        self.rows, self.row_shapes = (*self.arrays[0].shape, 1)[0], [x.shape[1:] for x in self.arrays]
        nbytes = sum(x.nbytes for x in self.arrays) + _text_bytes(self.arrays)
        self.load = np.array([self.rows, elements_in(self.arrays), nbytes])


class Queue:
    def __init__(self, run: Run, may_merge: bool, seconds_per_element: float, settings: Settings) -> None:
        self._run, self._may_merge, self._pace = run, may_merge, seconds_per_element
        self._batching, self._limits = settings.batching, settings.limits
        self._jobs: deque[_Job] = deque()
        self._load = np.zeros(3, np.int64)  # of all that wait: rows, elements and bytes
        self._worker: asyncio.Task[None] | None = None
        self._is_full = asyncio.Event()

    async def submit(self, arrays: list[Array]) -> list[Array]:
        rows, elements, nbytes = self._load.tolist()
        if (
            rows >= self._batching.rows * self._batching.queued_batches
            or elements * self._pace > self._limits.queue_seconds
            or nbytes >= self._limits.held_bytes
        ):
            raise Refusal(Code.OVERLOADED, "the model's queue is full: try again later")
        job = _Job(arrays, asyncio.get_running_loop().create_future())
        job.load[0] = min(max(job.rows, 1), self._batching.rows)  # however large, it is only one batch
        self._jobs.append(job)
        self._load += job.load
        if self._load[0] >= self._batching.rows:
            self._is_full.set()
        self._worker = self._worker or asyncio.create_task(self._work())
        try:
            return await job.future
        except asyncio.CancelledError:
            if job in self._jobs:  # or it would count against new requests until its turn came
                self._jobs.remove(job)
                self._load -= job.load
            raise

    async def _work(self) -> None:
        while self._jobs:
            if self._batching.wait_seconds and self._may_merge and self._load[0] < self._batching.rows:
                self._is_full.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._is_full.wait(), self._batching.wait_seconds)
            batch = self._take_batch()
            outcomes = await asyncio.get_running_loop().run_in_executor(None, self._outcomes, batch)
            for job, outcome in zip(batch, outcomes, strict=True):
                if job.future.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    job.future.set_exception(outcome)
                else:
                    job.future.set_result(outcome)
        self._worker = None

    def _take_batch(self) -> list[_Job]:
        """Takes the first job from the queue, with those that can join it. Drops cancelled jobs."""
        batch: list[_Job] = []
        rows = elements = 0
        while self._jobs:
            job = self._jobs[0]
            is_alike = self._may_merge and (not batch or job.row_shapes == batch[0].row_shapes)
            has_room = rows + job.rows <= self._batching.rows and elements * self._pace < _BATCH_SECONDS
            if batch and not (is_alike and has_room):
                break
            self._load -= self._jobs.popleft().load
            if not job.future.cancelled():
                batch.append(job)
                rows, elements = rows + job.rows, elements + job.load[1]
        return batch

    def _outcomes(self, batch: list[_Job]) -> list[list[Array] | Exception]:
        """Runs a batch. If it fails, retries its halves, so that only the jobs at fault get the error."""
        try:
            return list(self._results(batch)) if batch else []
        except Exception as error:
            if len(batch) == 1:
                return [error]
        return self._outcomes(batch[: len(batch) // 2]) + self._outcomes(batch[len(batch) // 2 :])

    def _results(self, batch: list[_Job]) -> list[list[Array]]:
        columns = zip(*(job.arrays for job in batch), strict=True)
        arrays = [np.concatenate(parts) for parts in columns] if len(batch) > 1 else batch[0].arrays
        start = time.perf_counter()
        results = self._run(arrays)
        if elements := elements_in(arrays):
            self._pace += _LEARNING_RATE * ((time.perf_counter() - start) / elements - self._pace)
        if len(batch) == 1:
            return [results]
        assert all(len(y) == len(arrays[0]) for y in results), "each job must get its own rows"
        ends = accumulate(job.rows for job in batch)
        return [[y[end - job.rows : end] for y in results] for job, end in zip(batch, ends, strict=True)]
