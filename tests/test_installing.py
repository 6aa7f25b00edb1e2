"""The README's example, and the ways to install the package."""

import subprocess
import sys
import venv
from pathlib import Path

import pytest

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
