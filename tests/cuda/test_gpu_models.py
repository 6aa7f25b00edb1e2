"""Whole models on the GPU, against Keras's stored results."""

import pickle

import numpy as np
import pytest
from reference import assert_close, keras_result, normal
from stored import MODELS, case

import fastinfer
from bench.gpu_models import write_network, write_table_model
from fastinfer.cli import main
from fastinfer.compare import gpu
from fastinfer.cuda import loaded
from fastinfer.cuda.device import is_simulated, open_device


@pytest.mark.parametrize("name", sorted(path.stem for path in MODELS.glob("*.keras")))
def test_each_family(name):
    model, x, (first, second) = case(name)
    assert_close(model.predict(x), first)
    assert_close(pickle.loads(pickle.dumps(model)).predict(x), second)
    assert model.predict(x[:0]).shape[0] == 0


def test_the_simulator_needs_no_driver(driver, monkeypatch):
    if not is_simulated():
        pytest.skip("it needs NUMBA_ENABLE_CUDASIM=1")
    from numba import cuda

    monkeypatch.setattr(loaded, "open_device", open_device)
    driver.calls()
    model, x, (want, _) = case("dense")
    for given in (x, x, cuda.to_device(np.asfortranarray(x))):
        assert_close(np.asarray(model.predict(given)), want)
    assert len(model._profile(x, 0)) == 1 and not driver.calls()


def test_a_traced_layer(keras3):
    import tensorflow as tf

    class Mixer(keras3.layers.Layer):
        def build(self, shape):
            self.kernel = self.add_weight(shape=(shape[-1], 3))

        def call(self, x):
            return tf.cumsum(tf.nn.softmax(x @ self.kernel), 1) * tf.cast(tf.shape(x)[1], x.dtype)

    model, x = keras3.Sequential([keras3.Input((None, 2)), Mixer(), keras3.layers.Dense(2)]), normal(2, 3, 2)
    assert_close(fastinfer.from_keras(model, device="cuda").predict(x), keras_result(model, x))


def test_a_repeated_call_takes_and_gives_what_the_first_does(tmp_path):
    path = write_table_model(tmp_path / "a.h5", 2)
    model, on_cpu = (fastinfer.load(path, device=device) for device in ("cuda", "cpu"))
    x = [np.array([[0.5], [2]]), np.array([[3], [9]])]
    for given in (x, x, tuple(x), dict(zip(model.input_names, x, strict=True))):
        for call in (model.predict, model.predict_on_batch, lambda x: model(x).numpy()):
            assert_close(call(given), on_cpu.predict(x))
    for wrong, message in [([x[0], x[1] + 1], "embedding"), (x[:1], "2 inputs"), ([x[0] * 1j, x[1]], "real")]:
        with pytest.raises(fastinfer.InputError, match=message):
            model.predict(wrong)


def test_a_repeated_call_keeps_to_keras_batches_and_state():
    (model, x, _), on_cpu = case("operations"), case("operations", "cpu")[0]
    for call in [lambda m: m.predict_on_batch(x), lambda m: m.predict(x), lambda m: m.predict(x, 34)] * 2:
        assert_close(call(model), call(on_cpu))
    model, x, (first, second) = case("stateful")
    model.predict(x)
    model.reset_states()
    assert_close([model.predict(x), model.predict(x)], [first, second])


def test_derivatives():
    (model, x, _), on_cpu = case("dense"), case("dense", "cpu")[0]
    assert_close(model.jacobian().predict(x[:2]), on_cpu.jacobian().predict(x[:2]))
    assert_close(model.gradient().predict([x, x[:, :2]]), on_cpu.gradient().predict([x, x[:, :2]]))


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
    for flags in ([], ["--profile"]):
        assert main(["inspect", *model, *flags]) == 0
        assert "network_" in capsys.readouterr().out
