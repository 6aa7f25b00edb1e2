"""The `fastinfer` command and the example."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from reference import save

from fastinfer.cli import main
from fastinfer.layers.activation.functions import ACTIVATIONS

EXAMPLES = Path(__file__).parents[2] / "examples"
DIGITS = str(EXAMPLES / "digits.keras")


def python(*arguments):
    return subprocess.run(
        [sys.executable, "-P", *arguments], capture_output=True, text=True, check=True
    ).stdout


def failure(capsys, *arguments):
    """The status, the output and the one line of the error."""
    try:
        status = main(arguments)
    except SystemExit as stop:
        status = stop.code
    output, error = capsys.readouterr()
    (line,) = error.splitlines()
    return status, output, line


def test_the_example_recognises_its_digits():
    pairs = re.findall(r"written (\d), predicted (\d)", python(str(EXAMPLES / "predict.py")))
    assert len(pairs) == 5
    assert all(written == predicted for written, predicted in pairs)


def test_the_package_runs_as_a_module():
    assert python("-m", "fastinfer", "--version").startswith("fastinfer ")


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("fastinfer", "fastinfer.compare"), ("fastinfer.cli", "keras tensorflow torch onnxruntime openvino")],
)
def test_an_import_brings_in_no_more_than_it_needs(module, unwanted):
    assert set(python("-c", f"import sys, {module}; print(*sys.modules)").split()).isdisjoint(
        unwanted.split()
    )


def test_inspect_shows_ports_layers_and_kernels(capsys):
    assert main(["inspect", DIGITS]) == 0
    overview, kernels = capsys.readouterr().out.split("Kernels")
    assert re.search(r"pixels +float32 +\(None, 64\)", overview)
    assert re.search(r"digit +float32 +\(None, 10\)", overview)
    assert "dropout" in overview
    assert "hidden" in kernels


def test_inspect_profiles_each_kernel(capsys):
    assert main(["inspect", DIGITS, "--profile", "--batch", "7"]) == 0
    profile = capsys.readouterr().out.split("timed on float32 (7, 64)")[1]
    assert re.search(r"[\d.]+ +\d+% .*hidden", profile)
    assert re.search(r"100% +total", profile)


def test_every_unsupported_layer_is_named(keras3, tmp_path, capsys):
    class Mystery(keras3.layers.Layer):
        def call(self, x):
            return x

    layers = [Mystery(name="first"), keras3.layers.Dense(2, name="fine"), Mystery(name="second")]
    path = str(save(keras3.Sequential([keras3.Input((3,)), *layers]), tmp_path, "keras"))

    status, output, _ = failure(capsys, "inspect", path)
    listing, unsupported = output.split("Unsupported")
    assert status == 1 and "fine" in listing
    assert [name for name in ("first", "fine", "second") if name in unsupported] == ["first", "second"]

    status, _, line = failure(capsys, "bench", path)
    assert status == 1 and "first" in line and "second" in line


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "COMMAND"),
        (["inspect", "absent.keras"], 1, "absent.keras"),
        (["inspect", __file__], 1, "fastinfer inspect: "),
        (["inspect", DIGITS, "--batch", "4"], 1, "--profile"),
        (["inspect", DIGITS, "--prof"], 2, "--prof"),
        (["bench", DIGITS, "--batch", "0"], 2, "positive"),
        (["bench", DIGITS, "--engine", "abacus"], 2, "litert"),
        (["bench", DIGITS, "--threads", "99999"], 1, "cores"),
    ],
)
def test_an_error_is_one_line(capsys, arguments, status, words):
    got, output, line = failure(capsys, *arguments)
    assert (got, output) == (status, "")
    assert words in line


def test_bench_checks_against_keras_and_compares(keras3, capsys):
    assert main(["bench", DIGITS, "--batch", "3", "--engine", "numpy"]) == 0
    output = capsys.readouterr().out
    assert "float32 (3, 64)" in output
    assert "unchecked" not in output
    assert "The fastest other engine, NumPy, takes" in output


@pytest.fixture
def three_layers(keras, tmp_path):
    inner = keras.Sequential([keras.Input((4,)), keras.layers.Activation("softsign", name="middle")])
    layers = [
        keras.Input((3,)),
        keras.layers.Dense(4, name="first"),
        inner,
        keras.layers.Dense(2, name="last"),
    ]
    return str(save(keras.Sequential(layers), tmp_path, "h5"))


def test_verify_uses_the_keras_that_saved_the_file(keras, three_layers, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("1,2,3\n4,5,6\n")
    assert (
        main(["verify", three_layers])
        == main(["verify", three_layers, "--input", f"{tmp_path}/rows.csv"])
        == 0
    )
    random, given = capsys.readouterr().out.splitlines()
    assert f"agrees with {keras.__name__} " in random and "on 2 rows" in given


def test_verify_names_the_first_layer_that_differs(three_layers, monkeypatch, capsys):
    monkeypatch.setitem(ACTIVATIONS, "softsign", ACTIVATIONS["tanh"])
    assert main(["verify", three_layers]) == 1
    assert "The first to differ is layer 'middle'" in capsys.readouterr().err
