import asyncio
from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
from served import save_version

from fastinfer.errors import InputError
from fastinfer.serve.batching import Queue
from fastinfer.serve.repository import Repository
from fastinfer.serve.settings import Batching, Limits, ModelSource, Settings
from fastinfer.serve.status import Code, Refusal


@pytest.fixture(autouse=True)
def stopped_clock(monkeypatch):
    """A queue sizes its batches by how long earlier ones took."""
    monkeypatch.setattr("fastinfer.serve.batching.time", SimpleNamespace(perf_counter=lambda: 0.0))


def behind_a_busy_model(requests, may_merge=True, pace=0.0, cancels_first=False, **settings):
    """The outcome of each request that arrives while the model works on another, and its batch sizes."""
    batches, is_busy, may_go_on = [], Event(), Event()

    def double(arrays):
        batches.append(len(arrays[0]))
        is_busy.set()
        may_go_on.wait(60)
        if (arrays[0] < 0).any():
            raise InputError("negative")
        return [arrays[0] * 2]

    async def main():
        queue = Queue(double, may_merge, pace, Settings((), **settings))
        first = asyncio.create_task(queue.submit([np.ones((1, 1))]))
        await asyncio.to_thread(is_busy.wait, 60)
        if cancels_first:
            gone = asyncio.create_task(queue.submit([np.array(requests[0])]))
            await asyncio.sleep(0)
            gone.cancel()
        waiting = [asyncio.create_task(queue.submit([np.array(x)])) for x in requests[cancels_first:]]
        await asyncio.sleep(0)
        may_go_on.set()
        await first
        return await asyncio.gather(*waiting, return_exceptions=True)

    outcomes = [x if isinstance(x, Exception) else x[0].tolist() for x in asyncio.run(main())]
    return outcomes, batches[1:]


def test_waiting_requests_run_together_if_they_are_alike():
    requests = [[[1]], [[2], [3]], [[4, 5]]]
    assert behind_a_busy_model(requests) == ([[[2]], [[4], [6]], [[8, 10]]], [3, 1])
    assert behind_a_busy_model(requests, may_merge=False)[1] == [1, 2, 1]
    assert behind_a_busy_model([[[1]]] * 5, batching=Batching(rows=2))[1] == [2, 2, 1]


def test_a_bad_request_fails_alone():
    outcomes, _ = behind_a_busy_model([[[1]], [[-1]], [[2]], [[3]]])
    assert isinstance(outcomes.pop(1), InputError)
    assert outcomes == [[[2]], [[4]], [[6]]]


@pytest.mark.parametrize(
    "bound", [{"batching": Batching(1, 2)}, {"pace": 1.5}, {"limits": Limits(body_bytes=2)}], ids=str
)
def test_a_full_queue_refuses_at_once(bound):
    *admitted, refused = behind_a_busy_model([[[1]]] * 3, **bound)[0]
    assert admitted == [[[2]], [[2]]] and refused.code is Code.OVERLOADED


def test_a_cancelled_request_frees_its_place_and_never_runs():
    requests = [[[1], [2]], [[3]], [[4]]]
    outcomes, batches = behind_a_busy_model(requests, cancels_first=True, batching=Batching(2, 1))
    assert (outcomes, batches) == ([[[6]], [[8]]], [2])


def test_a_configured_timeout_gathers_a_batch():
    async def main():
        queue = Queue(lambda x: [x[0] * len(x[0])], True, 0, Settings((), batching=Batching(2, 1, 600)))
        first = asyncio.create_task(queue.submit([np.ones(1)]))
        await asyncio.sleep(0.05)  # however long this takes, the first must still be waiting
        return await asyncio.wait_for(asyncio.gather(first, queue.submit([np.ones(1)])), 60)

    assert asyncio.run(main()) == [[2], [2]]


def test_a_refusal_fits_a_grpc_header_in_any_script():
    assert str(Refusal(Code.NOT_FOUND, "a" + "\U0001f600" * 1000)) == "a" + "\U0001f600" * 249


def test_no_request_makes_the_server_compile(keras3, tmp_path, monkeypatch):
    layers = [keras3.Input((4, 2)), keras3.layers.GlobalAveragePooling1D(), keras3.layers.Dense(1)]
    save_version(keras3.Sequential(layers), tmp_path, 1)
    (repository := Repository(Settings((ModelSource("m", tmp_path),)))).refresh()
    servable = repository.find("m").choose("")
    monkeypatch.setattr("fastinfer.api.pipeline.lower", None)
    assert asyncio.run(servable.predict([np.ones((1, 4, 2), "float32")]))[0].shape == (1, 1)
    with pytest.raises(InputError, match="expected shape"):
        asyncio.run(servable.predict([np.ones((1, 5, 2), "float32")]))
    if servable.shortcut:  # a busy machine may make the model too slow for one
        with pytest.raises(InputError, match="expected shape"):
            servable.shortcut.answer(b'{"instances": [[[1, 2]]]}')
