"""Whole models on the GPU, against Keras's stored results."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, normal

import fastinfer
from bench.gpu import write_network
from fastinfer.cli import main
from fastinfer.compare import gpu

MODELS = Path(__file__).parent / "models"


def case(name, **options):
    stored = np.load(MODELS / f"{name}.npz")
    return fastinfer.load(MODELS / f"{name}.keras", device="cuda", **options), stored["x"], stored["y"]


@pytest.fixture
def cuda():
    from fastinfer.cuda.driver import cuda

    return cuda


@pytest.mark.parametrize("name", sorted(path.stem for path in MODELS.glob("*.keras")))
def test_each_family(name):
    model, x, (first, second) = case(name)
    assert_close(model.predict(x), first)
    assert_close(pickle.loads(pickle.dumps(model)).predict(x), second)
    assert model.predict(x[:0]).shape[0] == 0


@pytest.mark.parametrize("name", ["dense", "stateful", "operations"])
def test_an_array_on_the_gpu_gives_a_result_there(name, cuda):
    model, x, wanted = case(name)
    awkward = cuda.to_device(np.asfortranarray(x.astype("float64")))
    for given, want in zip((cuda.to_device(x.astype(model.inputs[0].dtype)), awkward), wanted, strict=True):
        assert_close(model.predict(given).copy_to_host(), want)
    with pytest.raises(fastinfer.InputError, match="expected shape"):
        model.predict(cuda.to_device(x[:, :, None, None].copy()))


def test_a_tensor_of_pytorch_is_read_in_place(scale):
    if scale == 1 or not (torch := pytest.importorskip("torch")).cuda.is_available():
        pytest.skip("it needs a real GPU, and PyTorch built for it")
    model, x, (want, _) = case("dense")
    result = model.predict(torch.tensor(x, device="cuda", requires_grad=True))
    assert_close(torch.as_tensor(result, device="cuda").cpu().numpy(), want)


def test_a_traced_layer(keras3):
    import tensorflow as tf

    class Mixer(keras3.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], 3))

        def call(self, x):
            return tf.cumsum(tf.nn.softmax(x @ self.kernel), 1) * tf.cast(tf.shape(x)[1], x.dtype)

    model, x = keras3.Sequential([keras3.Input((None, 2)), Mixer(), keras3.layers.Dense(2)]), normal(2, 3, 2)
    assert_close(fastinfer.from_keras(model, device="cuda").predict(x), keras_result(model, x))


def test_a_bad_id_is_an_error_that_leaves_the_state_alone():
    model, x, (first, _) = case("stateful")
    with pytest.raises(fastinfer.InputError, match="embedding"):
        model.predict(x + 9)
    assert_close(model.predict(x), first)


def test_new_weights_compile_nothing(monkeypatch):
    model, x, _ = case("dense")
    on_cpu, weights = fastinfer.load(MODELS / "dense.keras"), [-w for w in model.get_weights()]
    monkeypatch.setattr("fastinfer.cuda.plan.Plan.of", None)
    for each in (model, on_cpu):
        each.set_weights(weights)
    assert_close(model.predict(x), on_cpu.predict(x))


def test_what_the_gpu_lacks_is_refused():
    for options, message in [({"device": "cuda:99"}, "sees"), ({"device": "cuda", "threads": 2}, "threads")]:
        with pytest.raises(fastinfer.DeviceError, match=message):
            fastinfer.load(MODELS / "dense.keras", **options)


def test_the_benchmark(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "ROUNDS", 1)
    monkeypatch.setattr(
        gpu, "ENGINES", {"fastinfer": gpu.ENGINES["fastinfer"], "Absent": lambda *_: __import__("_")}
    )
    assert main(["bench", str(write_network(tmp_path / "a.h5", (3, 4, 2), "relu")), "--device", "cuda"]) == 0
    *_, ours, absent = capsys.readouterr().out.splitlines()
    assert ours.split()[::2] == ["fastinfer", "1.00", "1.00"] and absent == "Absent: not installed"


def test_the_commands(tmp_path, capsys):
    stored, model = np.load(MODELS / "dense.npz"), [str(MODELS / "dense.keras"), "--device", "cuda"]
    assert (
        main(["predict", *model, str(MODELS / "dense.npz"), "--columns", "x", "-o", f"{tmp_path}/y.npy"]) == 0
    )
    assert_close(np.load(tmp_path / "y.npy"), stored["y"][0])
    assert main(["inspect", *model]) == 0
    assert "network_" in capsys.readouterr().out
