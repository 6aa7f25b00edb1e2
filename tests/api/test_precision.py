"""`precision=`, files that Keras quantized or pruned, and the accuracy report."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from reference import FORMATS, assert_close, keras_result, normal, randomize, save

import fastinfer
from fastinfer.cli import main

ROWS = normal(40, 160)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    keras = pytest.importorskip("keras")
    layers = [keras.layers.Dense(130, "relu"), keras.layers.Dense(140, "tanh"), keras.layers.Dense(5)]
    model = randomize(keras.Sequential([keras.Input((160,)), *layers]))
    return save(model, tmp_path_factory.mktemp("dense"), "keras")


def rounded(x, level):
    level = np.asarray(level, "float32")
    return np.rint(x * (127 / level)).clip(-127, 127) * (level.astype("float64") / 127)


def most_rows_agree(got, want):
    """Where an input lies halfway between two integers, the last bit of a sum decides its rounding."""
    errors = abs(got - want).reshape(len(want), -1).max(1) / abs(want).max()
    assert np.mean(errors < 2e-5) >= 0.9 and errors.max() < 1e-2


@pytest.mark.parametrize("backend", ["auto", "numba"])
@pytest.mark.parametrize("samples", [None, ROWS[:9] / 2], ids=["each row", "calibrated"])
def test_int8_is_what_its_definition_says(dense, samples, backend):
    model = fastinfer.load(dense, precision="int8", calibration=samples, backend=backend)
    (w1, b1, w2, b2, w3, b3), x, seen = model.get_weights(), ROWS, samples
    for weights, bias, activation in ((w1, b1, lambda y: np.maximum(y, 0)), (w2, b2, np.tanh)):
        level = abs(x).max(1, keepdims=True) if seen is None else abs(seen).max()
        x = activation(rounded(x, level) @ rounded(weights, abs(weights).max(0)) + bias)
        seen = None if seen is None else activation(seen @ weights + bias)
    most_rows_agree(model.predict(ROWS), x @ w3 + b3)  # the last layer is too small to gain


def test_int8_keeps_rows_apart(dense):
    model, x = fastinfer.load(dense, precision="int8"), ROWS.copy()
    x[0], x[1, 3], x[2] = 0, np.nan, 1e6
    y = model.predict(x)
    assert np.isnan(y[1]).all() and np.isfinite(y[[0, 2]]).all()
    np.testing.assert_array_equal(y[3:], model.predict(ROWS)[3:])


def test_int8_convolutions(keras3):
    layers = keras3.layers
    convolutions = [
        layers.Conv2D(34, 3, 2, "same", activation="relu"),
        layers.MaxPool2D(),
        layers.Conv2D(33, 2),
    ]
    original = randomize(keras3.Sequential([keras3.Input((None, 9, 17)), *convolutions]))
    x = normal(3, 11, 9, 17) * np.float32([1, 100, 10])[:, None, None, None]
    model, want = fastinfer.from_keras(original, precision="int8"), keras_result(original, x)
    errors = abs(model.predict(x) - want).max((1, 2, 3)) / abs(want).max((1, 2, 3))
    assert (errors > 1e-4).all() and (errors < 3e-2).all()


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_int8_rounds_features_after_their_normalization(keras3, is_calibrated):
    layers, units = keras3.layers, np.logspace(-3, 3, 160, dtype="float32")
    normalization = layers.Normalization(mean=units, variance=units**2)
    original, x = (
        keras3.Sequential([keras3.Input((160,)), normalization, layers.Dense(130)]),
        (ROWS + 1) * units,
    )
    model = fastinfer.from_keras(original, precision="int8", calibration=x if is_calibrated else None)
    weights, level = (
        model.get_weights()[0],
        abs(ROWS).max() if is_calibrated else abs(ROWS).max(1, keepdims=True),
    )
    most_rows_agree(model.predict(x), rounded(ROWS, level) @ rounded(weights, abs(weights).max(0)))


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_spectrograms_stay_float32(keras3, precision):
    signal, layers = keras3.Input((512,)), keras3.layers
    spectra = [
        layers.MelSpectrogram(512, 256, num_mel_bins=80)(signal),
        layers.STFTSpectrogram(frame_length=128)(layers.Reshape((512, 1))(signal)),
    ]
    original, x = (
        keras3.Model(signal, spectra),
        np.sin(np.arange(512, dtype="float32")) + normal(2, 512) / 100,
    )
    got, want = (fastinfer.from_keras(original, precision=each).predict(x) for each in (precision, "float32"))
    assert_close(got, want)


def test_int8_leaves_a_very_sparse_layer_to_the_sparse_kernel(keras3):
    original = keras3.Sequential([keras3.Input((160,)), keras3.layers.Dense(200, use_bias=False)])
    weights = normal(160, 200) * (normal(160, 200, seed=1) > 1.7)
    original.set_weights([weights])
    assert_close(fastinfer.from_keras(original, precision="int8").predict(ROWS), keras_result(original, ROWS))


def test_a_model_that_needs_its_batch_size_is_calibrated_and_reported_on(keras3):
    x = keras3.Input(batch_shape=(3, 160))
    original = keras3.Model(x, keras3.layers.Dense(40)(keras3.ops.reshape(x, (3, 2, 80))))
    samples = np.concatenate([ROWS[:39], ROWS[39:] * 3])  # the largest are in a batch that is not whole
    model = fastinfer.from_keras(original, precision="int8", calibration=samples)
    weights = model.get_weights()[0]
    want = rounded(ROWS[:39].reshape(39, 2, 80), abs(samples).max()) @ rounded(weights, abs(weights).max(0))
    most_rows_agree(model.predict(ROWS[:39], batch_size=3), want)
    report = fastinfer.accuracy_report(model, ROWS)
    assert (report.rows, report.batch_size) == (39, 3)
    with pytest.raises(fastinfer.InputError, match="calibration: layer 'reshape"):
        fastinfer.from_keras(original, precision="int8", calibration=ROWS[:2])


@pytest.mark.parametrize(
    "options", [{"precision": "bfloat16"}, {"precision": "int8", "calibration": ROWS}], ids=list
)
def test_pickles_and_new_weights_keep_the_precision(dense, options):
    model = fastinfer.load(dense, **options)
    model.set_weights([4 * x for x in model.get_weights()])
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict(ROWS), model.predict(ROWS))


@pytest.mark.parametrize(("precision", "shrinks_to"), [("bfloat16", 0.6), ("int8", 0.35)])
def test_the_accuracy_report(dense, precision, shrinks_to, tmp_path, capsys):
    model = fastinfer.load(dense, precision=precision)
    report, got, want = (
        fastinfer.accuracy_report(model, ROWS),
        model.predict(ROWS),
        fastinfer.load(dense).predict(ROWS),
    )
    assert (report.largest_error, report.mean_error) == pytest.approx(
        (abs(got - want).max(), abs(got - want).mean())
    )
    assert 0 < report.largest_error < 0.05 and report.top1_agreement == np.mean(
        got.argmax(1) == want.argmax(1)
    )
    assert report.weight_bytes < shrinks_to * report.float32_weight_bytes

    np.save(tmp_path / "rows.npy", ROWS)
    assert main(["verify", str(dense), "--precision", precision, "--data", str(tmp_path / "rows.npy")]) == 0
    assert capsys.readouterr().out.splitlines()[:5] == str(report).splitlines()[:5]


def test_the_command_calibrates_on_a_file(dense, tmp_path):
    np.save(tmp_path / "rows.npy", ROWS)
    flags = ["--precision=int8", f"--calibration={tmp_path / 'rows.npy'}", f"--output={tmp_path / 'y.npy'}"]
    assert main(["predict", str(dense), str(tmp_path / "rows.npy"), *flags]) == 0
    want = fastinfer.load(dense, precision="int8", calibration=ROWS).predict(ROWS)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), want)


@pytest.mark.parametrize("rounds_inputs", [True, False])
def test_files_that_keras_quantized(keras3, tmp_path, rounds_inputs):
    layers, ids = keras3.layers, np.random.default_rng(0).integers(10, size=(40, 3))
    model = keras3.Sequential(
        [
            keras3.Input((3,), dtype="int32"),
            layers.Embedding(10, 7),
            layers.EinsumDense("abc,cde->abde", (3, 2, 4), "relu", bias_axes="de"),
            layers.EinsumDense("abde,def->abf", (3, 6)),
            layers.EinsumDense("abc,bcd->abd", (3, 5)),
            layers.EinsumDense("...c,cd->...d", 9, bias_axes="d"),
            layers.Dense(9, "tanh"),
            layers.Dense(3, use_bias=False),
        ]
    )
    config = keras3.quantizers.Int8QuantizationConfig(
        **{} if rounds_inputs else {"activation_quantizer": None}
    )
    randomize(model).quantize(config=config)
    for file_format in FORMATS:
        ours = fastinfer.load(save(model, tmp_path, file_format))
        most_rows_agree(ours.predict(ids), keras_result(model, ids))
        assert_close(ours.get_weights(), model.get_weights(), 0)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ours)).predict(ids), ours.predict(ids))


@pytest.mark.filterwarnings("ignore:.*were skipped")
def test_a_quantized_layer_in_time_distributed_is_refused(keras3):
    model = keras3.Sequential([keras3.Input((2, 3)), keras3.layers.TimeDistributed(keras3.layers.Dense(4))])
    model.quantize("int8")
    with pytest.raises(fastinfer.UnsupportedError, match="Keras ignores its scales"):
        fastinfer.from_keras(model)


@pytest.mark.parametrize("file_format", FORMATS)
def test_files_with_pruning_wrappers(file_format):
    folder = Path(__file__).parent / "pruned"
    *x, want = np.load(folder / f"{file_format}.npz").values()
    model = fastinfer.load(folder / f"model.{file_format}")
    assert_close(model.predict(x), want)
    assert_close(pickle.loads(pickle.dumps(model)).predict(x), want)


@pytest.mark.parametrize(
    ("kind", "arguments"), [("Dense", [5]), ("EinsumDense", ["ab,bc->ac", 5]), ("Embedding", [9, 5])]
)
def test_quantized_lora_is_refused_until_it_is_saved(keras3, kind, arguments, tmp_path):
    layer = getattr(keras3.layers, kind)(*arguments, name="tuned")
    model = keras3.Sequential([keras3.Input((8,)), keras3.Sequential([layer])])
    model.quantize("int8")
    layer.enable_lora(2)
    for weight in layer.trainable_weights:
        weight.assign(normal(*weight.shape))
    with pytest.raises(fastinfer.UnsupportedError, match=r"LoRA.*tuned"):
        fastinfer.from_keras(model)
    path, x = save(model, tmp_path, "keras"), np.arange(24, dtype="float32").reshape(3, 8) * 5 % 9
    assert_close(fastinfer.load(path).predict(x), keras_result(keras3.saving.load_model(path), x))


def test_lora_beside_a_quantized_layer_is_not_refused(keras3):
    model = keras3.Sequential([keras3.Input((160,)), keras3.layers.Dense(4), keras3.layers.Dense(3)])
    model.layers[0].quantize("int8")
    model.layers[1].enable_lora(2)
    model.layers[1].lora_kernel_b.assign(normal(2, 3))
    most_rows_agree(fastinfer.from_keras(model).predict(ROWS), keras_result(model, ROWS))
