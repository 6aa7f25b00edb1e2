"""Inputs and results that lie on the GPU."""

import ctypes
import gc
import pickle
import weakref

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")

from foreign import ByDlpack, ByInterface, read_later
from reference import assert_close
from sketches import engine_for
from stored import case

import fastinfer
from fastinfer.cuda import dlpack, loaded

either_protocol = pytest.mark.parametrize("kind", [ByInterface, ByDlpack])


@either_protocol
@pytest.mark.parametrize("name", ["dense", "stateful", "operations"])
def test_an_array_on_the_gpu_gives_a_result_there(name, kind, device):
    model, x, wanted = case(name)
    awkward = np.asfortranarray(x[::-1], "float64")[::-1]
    for given, want in zip((x.astype(model.inputs[0].dtype), awkward), wanted, strict=True):
        result = model.predict(kind(device, given))
        assert result.__dlpack_device__() == (dlpack.CUDA, 0)
        assert_close(result.copy_to_host(), want)
    assert model.predict(kind(device, x[:0].copy())).shape[0] == 0
    with pytest.raises(fastinfer.InputError, match="expected shape"):
        model.predict(kind(device, np.stack([x, x], -1)))


@either_protocol
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_the_producers_stream_is_waited_for(kind, on_side_stream, device):
    model, x, (want, _) = case("dense")
    for _ in range(3):  # launched, made a graph, and replayed
        assert_close(np.asarray(model.predict(kind(device, x, on_side_stream))), want)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "uint64", "float16"])
def test_other_dtypes_and_broadcasts_are_converted_there(dtype, device):
    model, x, _ = case("dense")
    given = np.broadcast_to(np.array([1, 0, 3], dtype), x[:2].shape)
    assert_close(model.predict(ByDlpack(device, given)).copy_to_host(), model.predict(given))


def test_host_inputs_of_any_layout_may_stand_beside_those_on_the_gpu(device):
    engine = engine_for(lambda s: [s.input(3) - s.input(3)])
    x, y = np.arange(6, dtype="float32").reshape(2, 3), np.array([5.0, 7, 11])
    for rows, on_host in [(x[:1], y[None]), (x, np.broadcast_to(y, (2, 3))), (x, np.stack([y, y])[:, ::-1])]:
        (got,) = engine.run([engine.adopt("x", "float32", ByInterface(device, rows)), on_host])
        assert np.array_equal(got.copy_to_host(), rows - on_host)


def test_a_large_batch_on_the_gpu_runs_in_parts(device):
    engine, x = engine_for(lambda s: [s.input(3) * 2]), np.arange(21, dtype="float32").reshape(3, 7).T
    engine._allowance = 60
    for given in (x, x.copy()):
        (got,) = engine.run([engine.adopt("x", "float32", ByDlpack(device, given))])
        assert np.array_equal(got.copy_to_host(), x * 2)


@either_protocol
def test_an_array_on_another_gpu_is_refused(kind, driver):
    model, x, (want, _) = case("dense")
    elsewhere = kind(loaded.open_device(1), x)
    result = case("dense", "cuda:1")[0].predict(elsewhere)
    assert_close(result.copy_to_host(), want)
    for given in (elsewhere, result.reshape(-1, 1)):
        with pytest.raises(fastinfer.DeviceError, match="lies on cuda:1, but the model on cuda:0"):
            model.predict(given)


def test_a_tensor_that_declines_to_be_shared_goes_through_the_host():
    model, x, (want, _) = case("dense")

    class LikeTensorFlow:
        def __dlpack_device__(self):
            return dlpack.CUDA, 1

        def __dlpack__(self, stream=None):
            raise RuntimeError("no streams")

        def __array__(self, dtype=None, copy=None):
            return x

    assert_close(model.predict(LikeTensorFlow()), want)


def test_what_no_kernel_can_read_is_refused(device):
    model, x, _ = case("dense")
    for change, message in [
        ({"typestr": "<c8"}, "real numbers"),
        ({"typestr": ">f4"}, "real numbers"),
        ({"strides": (12, 3)}, "aligned"),
        ({"mask": x}, "no mask"),
        ({"shape": ()}, "single number"),
        ({"data": (x.ctypes.data, False)}, "no GPU holds"),
    ]:
        given = ByInterface(device, x)
        given.interface |= change
        with pytest.raises(fastinfer.InputError, match=message):
            model.predict(given)
    del given
    gc.collect()


def test_a_result_can_be_cut_pickled_and_fed_on(device):
    engine, x = engine_for(lambda s: [s.input(3) + 1]), np.arange(12, dtype="float32").reshape(4, 3)
    (y,) = engine.run([engine.adopt("x", "float32", ByDlpack(device, x))])
    (z,) = engine.run([engine.adopt("y", "float32", y[1:3])])
    assert np.array_equal(z.numpy(), x[1:3] + 2) and np.array_equal(y[-1], x[-1] + 1)
    assert np.array_equal(pickle.loads(pickle.dumps(y.reshape(-1))), x.ravel() + 1)


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_describes_the_result_and_keeps_it_alive(max_version, device):
    model, x, (want, _) = case("dense")
    result = model.predict(ByDlpack(device, x))
    capsule, block = result.__dlpack__(stream=1, max_version=max_version), weakref.ref(result._owner)
    del result
    tensor = dlpack.tensor_in(capsule)
    assert (tensor.device_type, tensor.device_id, tensor.dtype_name) == (2, 0, "float32")
    assert tuple(tensor.shape[: tensor.ndim]) == want.shape and ctypes.sizeof(tensor) == 48
    model.predict(ByDlpack(device, -x))
    assert_close(read_later(device, tensor.data + tensor.byte_offset, want, 1)(), want)
    del capsule
    assert block() is None


@pytest.mark.parametrize("way", ["default stream", "side stream", "unknown stream"])
def test_a_dropped_result_is_not_overwritten_under_its_reader(way, device):
    model, x, (want, _) = case("dense")
    first, second = (ByDlpack(device, each, on_side_stream=True) for each in (x, -x))
    result, stream = model.predict(first), 1 if way == "default stream" else first.stream
    if way == "unknown stream":
        address = result.__cuda_array_interface__["data"][0]
    else:
        address = dlpack.tensor_in(capsule := result.__dlpack__(stream=stream)).data
        del capsule
    wait = read_later(device, address, want, stream)
    del result
    model.predict(second)
    assert_close(wait(), want)


def test_results_in_a_steady_loop_allocate_nothing(device, driver):
    model, x, _ = case("dense")
    given = ByDlpack(device, x)
    for _ in range(3):
        driver.calls()
        model.predict(given)
    assert not [name for name in driver.calls() if "Alloc" in name or "Free" in name]


def test_a_tensor_of_pytorch(simulation):
    if simulation or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("it needs a real GPU, and PyTorch built for it")
    model, x, (want, _) = case("dense")
    with torch.cuda.stream(torch.cuda.Stream()):
        result = model.predict(torch.tensor(x, device="cuda", requires_grad=True))
        assert_close(torch.from_dlpack(result).cpu().numpy(), want)
        assert_close(torch.as_tensor(result, device="cuda").cpu().numpy(), want)
