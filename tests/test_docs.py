"""Runs the examples of the README and the docs, checks what they show, and follows the links.

An example shows its output in a comment after each `print(...)`, or in a `text` block right below it.
There, "..." stands for any text.
"""

import doctest
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import fastinfer
from bench.serving.process import free_port, running

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# A Python example with one of these needs what the tests do not have; a command installs, or takes minutes.
ELSEWHERE = ('device="cuda"', "spark.", "map_batches", "RepeatVector")
SLOW_COMMANDS = ("pip install", ".ci/run", "python -m bench", "fastinfer bench", "fastinfer serve")
PIXELS = np.loadtxt(ROOT / "examples/digits.csv", delimiter=",")[:, 1:]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def examples(page, language):
    """Each block of code, with the output that the page shows for it, or None."""
    lines = r"((?:(?!```).*\n)*)"
    found = re.findall(rf"^```{language}\n{lines}```\n(?:\n```text\n{lines}```)?", page.read_text(), re.M)
    assert len(found) == len(blocks(page, language))
    for code, below in found:
        yield code, below or "\n".join(re.findall(r"^ *print\(.*\)  # (.*)", code, re.M)) or None


def assert_shows(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert shown is None or doctest.OutputChecker().check_output(shown, printed, flags), printed


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [x for x in PAGES if blocks(x, language)], ids=lambda page: page.name
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working folder, with the files that examples name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    Path("examples").symlink_to(ROOT / "examples")
    shutil.copy("examples/digits.keras", "model.keras")
    np.savetxt("rows.csv", PIXELS, "%d", ",")
    names = ",".join(["id", *(f"p{i}" for i in range(64))])
    np.savetxt("customers.csv", np.c_[range(5), PIXELS], "%d", ",", header=names, comments="")
    Path("rows.jsonl").write_text("".join(f"{row}\n" for row in PIXELS.tolist()))
    return tmp_path


def names_for(page, keras):
    """What the examples of a page take for granted."""
    names = {
        "np": np,
        "fastinfer": fastinfer,
        "keras": keras,
        "x": PIXELS,
        "x_test": PIXELS,
        "y": np.arange(5),
    }
    if page.name in ("api.md", "precision.md"):
        names["keras_model"] = model = keras.saving.load_model("model.keras", compile=False)
        model.compile("sgd", "sparse_categorical_crossentropy")
        Path("model.json").write_text(model.to_json())
        model.save_weights("model.weights.h5")
        Path("model.weights.h5").rename("weights.h5")
    if page.name == "scoring.md":
        import dask.array
        import dask.dataframe
        import pandas

        table = pandas.DataFrame({"id": [1, 2], "age": [30.0, 40], "income": [1.0, 2]})
        Path("rows").mkdir()
        table.to_parquet("rows/0.parquet")
        names["model"] = fastinfer.from_keras(
            keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, name="score")])
        )
        names |= {"dask_array": dask.array.ones((4, 2)), "dask_frame": dask.dataframe.from_pandas(table)}
    return names


@pages_with("python")
def test_python_examples(page, folder, keras3, monkeypatch, capsys):
    monkeypatch.setattr("fastinfer.formats.limits.MAX_WEIGHT_BYTES", 16 << 30)  # one example assigns to it
    names = names_for(page, keras3)
    for code, shown in examples(page, "python"):
        if not any(word in code for word in ELSEWHERE):
            capsys.readouterr()
            exec(compile(code, page.name, "exec"), names)
            assert_shows(shown, capsys.readouterr().out)


@pages_with("sh")
def test_commands(page, folder):
    port = free_port()
    with ExitStack() as servers:
        for code, shown in examples(page, "sh"):
            lines = code.replace("\\\n", "").splitlines()
            for line in lines:
                if line.startswith("fastinfer serve examples/"):
                    command = ["-m", *line.partition("#")[0].split(), "--port=0", f"--rest_api_port={port}"]
                    servers.enter_context(running(command, port))
            script = "\n".join(["set -e", *(line for line in lines if not line.startswith(SLOW_COMMANDS))])
            script = script.replace("curl localhost:8501", f"curl --fail --noproxy '*' 127.0.0.1:{port}")
            assert_shows(shown, subprocess.check_output(["sh", "-c", script], text=True))


def test_shown_values_are_found_and_compared(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nprint(1)  # 1\n```\n\n```python\nf()\n```\n\n```text\n0.5...\n```\n")
    assert [shown for _, shown in examples(page, "python")] == ["1", "0.5...\n"]
    assert_shows("0.5...\n", "0.51\n")
    with pytest.raises(AssertionError):
        assert_shows("0.5...\n", "0.61\n")


def test_the_layer_in_the_architecture_is_the_real_one():
    sources = "".join(
        (ROOT / path).read_text()
        for path in ("fastinfer/layers/reshaping/shapes.py", "tests/layers/test_dense_networks.py")
    )
    assert all(block.strip() in sources for block in blocks(ROOT / "docs/architecture.md", "python"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_source_files_that_a_page_names_exist(page):
    for path in re.findall(r"`(\w+(?:/\w+)+\.(?:py|pyx|c|h))`", page.read_text()):
        assert (ROOT / path).exists() or (ROOT / "fastinfer" / path).exists(), path


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)(?:#([^)]*))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings], anchor
