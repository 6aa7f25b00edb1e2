"""What `predict` takes, what it returns, and what it says when it refuses."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize, save

import fastinfer
from fastinfer.cpu.target import runnable_targets

DIGITS = Path(__file__).parents[2] / "examples" / "digits.keras"


@pytest.fixture(scope="module")
def digits():
    return fastinfer.load(DIGITS)


def pixels(rows):
    return np.random.default_rng(rows).integers(0, 17, (rows, 64)).astype("float32")


def two_by_two(keras, as_dicts=False):
    b, a = keras.Input((3,), name="b"), keras.Input((2,), name="a")
    joined = keras.layers.Concatenate()([b, a])
    y, x = keras.layers.Dense(4, name="y")(joined), keras.layers.Dense(1, "sigmoid", name="x")(joined)
    return randomize(
        keras.Model({"b": b, "a": a}, {"y": y, "x": x}) if as_dicts else keras.Model([b, a], [y, x])
    )


@pytest.mark.parametrize("backend", [*runnable_targets(), "numba"])
def test_widths_and_batch_sizes_on_each_instruction_set(keras, backend, tmp_path, monkeypatch):
    widths, x = (1, 5, 15, 16, 17, 63, 1000), keras.Input((17,))
    hidden = [keras.layers.BatchNormalization()(keras.layers.Dense(n, "relu")(x)) for n in widths]
    model = randomize(
        keras.Model(x, [keras.layers.Dense(n, "tanh")(h) for n, h in zip(widths[::-1], hidden, strict=True)])
    )
    if backend != "numba":
        monkeypatch.setenv("FASTINFER_ISA", backend)
    for file_format in ("keras", "h5"):
        ours = fastinfer.load(
            save(model, tmp_path, file_format), backend="numba" if backend == "numba" else "auto"
        )
        for rows in (0, *widths):
            assert_close(ours.predict(normal(rows, 17)), keras_result(model, normal(rows, 17)))


@pytest.mark.parametrize("rows", [1, 700])
@pytest.mark.parametrize(
    "dtype", ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f8", "g", ">f4", ">i8"]
)
def test_any_numeric_dtype(digits, dtype, rows):
    x = pixels(rows).astype(dtype)
    np.testing.assert_array_equal(digits.predict(x), digits.predict(x.astype("float32")))


@pytest.mark.parametrize("rows", [3, 70_000])
def test_any_memory_layout(digits, rows, tmp_path):
    x = pixels(rows)
    np.save(tmp_path / "x.npy", x)
    forms = [
        np.asfortranarray(x),
        x[::-1, ::-1].copy()[::-1, ::-1],
        np.repeat(x, 2, axis=1).astype("int64")[:, ::2],
        np.frombuffer(b"?" + x.tobytes(), "float32", offset=1).reshape(x.shape),  # unaligned and read-only
        np.load(tmp_path / "x.npy", mmap_mode="r"),
    ]
    for form in forms:
        np.testing.assert_array_equal(digits.predict(form), digits.predict(x))


def test_other_spellings_of_one_input(digits):
    x = pixels(3)
    name = digits.input_names[0]
    for form in ([x], (x,), x.tolist(), list(x), {name: x}, {name: x.tolist(), "extra": 1}, x[..., None]):
        np.testing.assert_array_equal(digits.predict(form, batch_size=2, verbose=0), digits.predict(x))
    for result in (digits(x), digits(x, training=False), digits.predict_on_batch(x.tolist())):
        np.testing.assert_array_equal(result, digits.predict(x))
    assert digits.predict([x[0]]).shape == (1, 10)
    assert digits.predict(x, batch_size=1, steps=2).shape == (2, 10)


def test_results_are_fresh_and_the_callers_own(keras3):
    model, x = fastinfer.from_keras(two_by_two(keras3)), [normal(2, 3), normal(2, 2)]
    first, second = model.predict(x), model.predict(x)
    for y in first:
        assert y.flags.owndata and y.flags.writeable and y.flags.c_contiguous
        y[:] = np.nan
    assert not any(np.isnan(y).any() for y in (*second, *model.predict(x)))


@pytest.mark.parametrize("as_dicts", [False, True])
def test_several_inputs_and_outputs(keras, as_dicts):
    original, x = two_by_two(keras, as_dicts), {"a": normal(5, 2), "b": normal(5, 3)}
    model, want = fastinfer.from_keras(original), original.predict(x, verbose=0)
    in_order = [x[name] for name in model.input_names]
    assert model.input_names == (["a", "b"] if as_dicts else ["b", "a"])
    for form in (x, in_order, tuple(in_order), {key: value.tolist() for key, value in x.items()}):
        got = model.predict(form)
        assert type(got) is type(want)
        assert_close(got, want)
    assert (model.input_shape, model.output_shape) == (original.input_shape, original.output_shape)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([normal(2, 4), normal(2, 2)], r"input 'b': expected shape \(None, 3\), but got \(2, 4\)"),
        ([normal(3), normal(2)], r"add the batch axis"),
        ([normal(2, 3), normal(3, 2)], "same number of rows, but 'b' has 2, 'a' has 3"),
        ([normal(0, 3), normal(3, 2)], "same number of rows"),
        (normal(2, 3), r"takes 2 inputs, \['b', 'a'\]"),
        ({"b": normal(2, 3)}, r"\['a'\] are missing"),
        ([normal(2, 3), None], "input 'a': expected an array of real numbers, but got NoneType"),
        ([normal(2, 3), normal(2, 2).astype("complex64")], "an array of complex64"),
        ([normal(2, 3), np.full((2, 2), "1")], "real numbers"),
        ([normal(2, 3), [[1, 2], [3]]], "does not make an array"),
    ],
)
def test_bad_inputs(keras3, x, message):
    with pytest.raises(fastinfer.InputError, match=message):
        fastinfer.from_keras(two_by_two(keras3)).predict(x)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"backend": "jax"}, fastinfer.InputError),
        ({"threads": 0}, fastinfer.InputError),
        ({"seed": "one"}, fastinfer.InputError),
        ({"outputs": []}, fastinfer.InputError),
        ({"device": "tpu"}, fastinfer.DeviceError),
        ({"precision": "int4"}, fastinfer.UnsupportedError),
        ({"precision": "int8", "device": "cuda"}, fastinfer.DeviceError),
        ({"calibration": [[0] * 64]}, fastinfer.InputError),
        ({"calibration": [[0] * 3], "precision": "int8"}, fastinfer.InputError),
        ({"custom_objects": ["relu"]}, fastinfer.InputError),
    ],
)
def test_bad_options(options, error):
    with pytest.raises(error, match=next(iter(options))):
        fastinfer.load(DIGITS, **options)


def test_options_that_change_nothing(digits):
    model = fastinfer.load(
        DIGITS.read_bytes(), custom_objects={"unused": abs}, compile=False, safe_mode=False
    )
    np.testing.assert_array_equal(model.predict(pixels(2)), digits.predict(pixels(2)))


def test_an_instruction_set_that_the_cpu_lacks(monkeypatch):
    monkeypatch.setenv("FASTINFER_ISA", "sse" if "neon" in runnable_targets() else "neon")
    with pytest.raises(fastinfer.DeviceError, match="FASTINFER_ISA"):
        fastinfer.load(DIGITS)


def test_open_sizes_compile_nothing_and_are_checked(keras3, monkeypatch):
    a, b = keras3.Input((None, 2)), keras3.Input((None, 2))
    original = randomize(keras3.Model([a, b], keras3.layers.Conv1D(3, 4, name="wide")(a + b)))
    model = fastinfer.from_keras(original)
    monkeypatch.setattr("fastinfer.cpu.codegen.load", None)
    for length in (4, 5, 333):
        x = [normal(2, length, 2), normal(2, length, 2, seed=1)]
        assert_close(model.predict(x), keras_result(original, x))
    for lengths, message in [
        ((3, 3), "'wide'.*smaller than the window"),
        ((5, 6), "differ"),
        ((0, 0), "shape"),
    ]:
        with pytest.raises(fastinfer.InputError, match=message):
            model.predict([normal(2, length, 2) for length in lengths])


def test_batch_size_counts_when_rows_depend_on_each_other(keras3):
    x = keras3.Input((3,))
    original, rows = keras3.Model(x, x - keras3.ops.mean(x, axis=0)), normal(70, 3)
    model = fastinfer.from_keras(original)
    for batch_size in (None, 7):
        assert_close(model.predict(rows, batch_size), original.predict(rows, batch_size, verbose=0))
    assert_close(model(rows), keras_result(original, rows))


def test_a_file_with_no_input_shape_is_built_at_the_first_call(keras2, tmp_path):
    original = keras2.Sequential([keras2.layers.Flatten(), keras2.layers.Dense(2)])
    (tmp_path / "model.json").write_text(original.to_json())
    want = original(normal(5, 3, 4)).numpy()
    original.save_weights(tmp_path / "weights.h5")
    model = fastinfer.load(tmp_path / "model.json", weights=tmp_path / "weights.h5")
    assert_close(model.predict(normal(5, 3, 4)), want)
    assert model.input_shape == (None, 3, 4)


def test_weights_can_be_read_and_replaced(keras, monkeypatch):
    layers = [keras.Input((4,)), keras.layers.BatchNormalization(), keras.layers.Dense(3)]
    original, x = randomize(keras.Sequential(layers)), normal(5, 4)
    model = fastinfer.from_keras(original)
    assert_close(model.get_weights(), original.get_weights(), 0)
    assert model.count_params() == original.count_params()
    with monkeypatch.context() as patch:
        patch.setattr("fastinfer.cpu.codegen.load", None)
        model.set_weights(randomize(original, seed=1).get_weights())
    assert_close(model.predict(x), keras_result(original, x))

    weights = original.get_weights()
    weights[2] += 1e3  # a mean so large that folding it would be inaccurate
    original.set_weights(weights)
    model.set_weights(weights)
    assert len(model._kernels()) == 2
    assert_close(model.predict(x), keras_result(original, x))
    with pytest.raises(fastinfer.InputError, match="shapes"):
        model.set_weights(weights[1:])


def test_summary(keras3):
    lines = []
    fastinfer.from_keras(two_by_two(keras3)).summary(print_fn=lines.append)
    assert ["y", "(Dense)", "(None,", "4)", "24"] in [line.split() for line in lines]
    assert lines[-1] == "Total parameters: 30"


def test_denormals_are_flushed_only_during_the_call(keras3):
    model = fastinfer.from_keras(keras3.Sequential([keras3.Input((1,)), keras3.layers.Rescaling(1e-10)]))
    tiny = np.full((1, 1), 1e-30, "float32")
    assert model.predict(tiny) == 0
    assert (tiny * np.float32(1e-10)).view("int32") != 0


def test_loading_imports_nothing_heavy_and_can_dump_every_stage():
    program = f"""
import sys, fastinfer
fastinfer.load({str(DIGITS)!r})
print(sorted({{"keras", "tensorflow", "tf_keras", "numba"}} & set(sys.modules)))
"""
    environment = os.environ | {"FASTINFER_DEBUG": "all"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "[]\n"
    for stage in ("graph", "rewrites", "schedule", "ir", "asm"):
        assert f"=== {stage}: " in done.stderr
