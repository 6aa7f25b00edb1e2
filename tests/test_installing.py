"""The examples, and the ways to install the package."""

import re
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

import fastinfer

ROOT = Path(__file__).parent.parent


def run(*command, folder):
    done = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def assert_recognises_the_digits(python, folder):
    lines = run(python, ROOT / "examples/predict.py", folder=folder).splitlines()
    pairs = [(words[1].rstrip(","), words[3]) for words in map(str.split, lines)]
    assert len(pairs) == 5 and all(written == predicted for written, predicted in pairs)


def test_the_example(tmp_path):
    assert_recognises_the_digits(sys.executable, tmp_path)


def test_the_custom_layer_example(tmp_path):
    printed = run(sys.executable, ROOT / "examples/custom_layer.py", folder=tmp_path)
    assert list(map(float, printed.split())) == pytest.approx([-0.34, 0.664], abs=1.5e-3)  # Keras's


def test_the_streaming_example(tmp_path):
    stepped, whole = re.findall(
        r"-?\d\.\d+", run(sys.executable, ROOT / "examples/streaming.py", folder=tmp_path)
    )
    assert float(stepped) == pytest.approx(float(whole), abs=1.5e-4) and float(whole) != 0


def test_the_numba_example(tmp_path):
    label, *pixels = np.loadtxt(ROOT / "examples/digits.csv", delimiter=",", dtype=int)[0]
    confidence = fastinfer.load(ROOT / "examples/digits.keras").predict(pixels * (1 - np.eye(64)))[:, label]
    assert f"pixel {confidence.argmin()}:" in run(
        sys.executable, ROOT / "examples/from_numba.py", folder=tmp_path
    )


def test_the_c_example(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    commands = re.findall(r"^ {7}(.+?)(?: \*/)?$", (ROOT / "examples/from_c.c").read_text(), re.M)[:2]
    script = f"{sys.executable} -m {' && '.join(commands)}"
    assert run("sh", "-c", script, folder=tmp_path).endswith("predicted 1\n")


def wheel_from_sdist(python, folder):
    run("git", "clone", ROOT, "clone", folder=folder)
    run(python, "-m", "pip", "install", "build", folder=folder)
    run(
        python, "-m", "build", "--outdir", "dist", "clone", folder=folder
    )  # the sdist first, and from it the wheel
    (wheel,) = (folder / "dist").glob("*.whl")
    return wheel


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_last_commit_installs_and_predicts_without_keras(source, tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env/bin/python"
    package = wheel_from_sdist(python, tmp_path) if source == "wheel" else f"git+{ROOT.as_uri()}"
    run(python, "-m", "pip", "install", package, folder=tmp_path)

    assert_recognises_the_digits(python, tmp_path)
    assert "Dense" in run(
        tmp_path / "env/bin/fastinfer", "inspect", ROOT / "examples/digits.keras", folder=tmp_path
    )
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert (site / "fastinfer/py.typed").exists() and (site / "fastinfer/runtime/native.pyi").exists()
    assert not [*site.glob("*keras*"), *site.glob("tensorflow*")]
