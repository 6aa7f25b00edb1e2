"""What the host asks of the driver, and what it does when the driver fails."""

import gc
import os
import threading
import warnings
from collections import Counter

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from cuda.bindings import driver as cu
from foreign import ByDlpack
from reference import assert_close
from sketches import engine_for
from stored import case

import fastinfer
from fastinfer.graph import ops

OUT_OF_MEMORY, LAUNCH_FAILED = 2, 719


def doubling():
    return engine_for(lambda s: [ops.cumsum(s.input("t"), 1) * 2])


def check(engine, rows, length):
    x = np.arange(rows * length, dtype="float32").reshape(rows, length)
    assert np.array_equal(engine.run([x])[0], np.cumsum(x, 1) * 2)


def test_a_repeated_call_is_one_graph_between_two_copies(driver):
    model, x, (want, _) = case("attention")
    assert len(model._kernels()) > 1 or model._kernels()[0][0].startswith("network")
    for _ in range(3):
        driver.calls()
        assert_close(model.predict(x), want)
    work = [name for name in driver.calls() if not name.startswith(("cuCtx", "cuThread"))]
    assert work == ["cuMemcpyAsync", "cuGraphLaunch", "cuMemcpyAsync", "cuStreamSynchronize"]


def test_graphs_are_bounded_in_number_and_in_size(driver, tune):
    for limits, most in [({"kept_shapes": 3}, 3), ({"kept_launches": 2}, 2), ({"kept_launches": 0}, 0)]:
        tune(**limits)
        before, engine = driver.live()["executable"], doubling()
        for length in (6, 1, 2, 3, 4, 6):
            check(engine, 1, length)
            check(engine, 1, length)
        assert driver.live()["executable"] - before == most
        del engine


def test_no_graph_outlives_its_memory(driver):
    engine = doubling()
    for length in (2, 2, 300, 2, 2):
        check(engine, 1, length)


def test_a_dropped_model_gives_everything_back(driver):
    case("dense")[0].predict(np.zeros((1, 3)))
    gc.collect()
    before, (model, x, _) = driver.live(), case("dense")
    for _ in range(2):
        model.predict(x)
        model.set_weights(model.get_weights())
    model._profile(x, 0)
    del model
    gc.collect()
    assert driver.live() == before


def test_the_threads_context_and_other_captures_are_left_alone(device, driver):
    driver.another_thread_captures = True
    model, x, (want, _) = case("dense", "cuda:1")
    with device.current():
        context = cu.cuCtxGetCurrent()[1]
        assert_close(model.predict(x), want)
        assert cu.cuCtxGetCurrent()[1] == context
    assert_close(model.predict(x), want)
    assert int(cu.cuCtxGetCurrent()[1]) == 0
    usual = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    assert cu.cuThreadExchangeStreamCaptureMode(usual)[1] == usual


def test_threads_share_a_model():
    model, x, (want, _) = case("dense")
    results = {}

    def work(row):
        results[row] = [model.predict(x[row : row + 1]) for _ in range(3)]

    threads = [threading.Thread(target=work, args=[row]) for row in range(3)]
    for each in (threading.Thread.start, threading.Thread.join):
        list(map(each, threads))
    assert_close(np.concatenate([results[row] for row in range(3)], 1), np.stack([want[:3]] * 3))


def test_a_forked_process_is_told_to_spawn():
    model, x, (want, _) = case("dense")
    model.predict(x)
    with warnings.catch_warnings(action="ignore"):  # of a fork beside threads
        child = os.fork()
    if not child:
        try:
            model.predict(x)
        except fastinfer.DeviceError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(model.predict(x), want)


def test_whichever_call_fails_it_is_a_device_error_and_the_model_goes_on(device, driver):
    _, x, (want, _) = case("dense")
    given = ByDlpack(device, x)

    def use(models):
        models.append(case("dense")[0])
        for each in (x, x, given):
            models[0].predict(each)

    use([])
    driver.calls()
    use([])
    for name, count in Counter(driver.calls()).items():
        if not any(word in name for word in ("Destroy", "Free", "Unload", "Pop", "Exchange")):
            for after in {0, count // 2} if "Push" not in name else [0]:
                gc.collect(1)
                driver.fail(name, LAUNCH_FAILED, after)
                with pytest.raises(fastinfer.DeviceError, match="CUDA_ERROR_LAUNCH_FAILED"):
                    use(models := [])
                for model in models:
                    assert_close(model.predict(x), want)


def test_a_batch_that_does_not_fit_is_cut_smaller(device, driver):
    engine = doubling()
    with device.current():
        driver.capacity -= device.free_bytes() - 3000
    check(engine, 8, 64)


def test_running_out_of_memory_says_so_and_leaves_the_model_usable(device, driver):
    engine = doubling()
    for _ in range(2):
        check(engine, 2, 3)
    with device.current():
        driver.capacity -= device.free_bytes() - 2000
    with pytest.raises(fastinfer.DeviceError, match=r"cuda:0 is out of memory: 7\.6 MiB are needed"):
        check(engine, 2, 1_000_000)
    check(engine, 2, 3)
    driver.fail("cuGraphInstantiateWithFlags", OUT_OF_MEMORY)
    check(engine, 2, 3)
    assert not driver.failing_status


def test_new_weights_that_do_not_fit_leave_the_old_ones(device, driver):
    model, x, (want, _) = case("dense")
    model.predict(x)
    driver.capacity = 0
    with pytest.raises(fastinfer.DeviceError, match="out of memory"):
        model.set_weights([-w for w in model.get_weights()])
    assert_close(model.predict(x), want)


def test_a_profile_gives_each_kernel_its_own_time(driver):
    engine = engine_for(lambda s: [ops.cumsum(s.input("t"), 1), s.inputs[0] * 2])
    times = {name: seconds for name, _, seconds in engine.profile([np.ones((1, 8), "float32")], 0)}
    # The stand-in's clock counts a microsecond for each block.
    assert times == pytest.approx({"plain_cumsum_nxt": 1e-6, "plain_multiply_nxt": 2e-6}, rel=1e-3)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda device, memory: device.stream().copy(memory.address + 8, memory.address, 16),
        lambda device, memory: cu.cuMemFree(memory.address + 8),
        lambda device, memory: cu.cuStreamSynchronize(int(device.stream().handle)),
        lambda device, memory: cu.cuLaunchKernel(0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0),
        lambda device, memory: (x := cu.cuCtxPopCurrent()[1], cu.cuMemAlloc(8), cu.cuCtxPushCurrent(x)),
    ],
)
def test_the_stand_in_sees_a_broken_rule(mistake, device, driver):
    with device.current():
        try:
            mistake(device, device.allocate(16))
        except fastinfer.DeviceError as error:
            assert "INVALID_VALUE" in str(error)
    broken, driver.violation = driver.violation, b""
    assert broken
