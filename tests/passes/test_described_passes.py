"""The docs show the passes, and what they make of the worked example, as they are."""

import re
from pathlib import Path

import pytest

from fastinfer.compiler import passes, plan_for_cpu
from fastinfer.cpu.options import CpuOptions
from fastinfer.cpu.target import TARGETS
from fastinfer.formats import open_model
from fastinfer.lowering.lower import Request, lower
from fastinfer.passes import Guards

DOCS = Path(__file__).parents[2] / "docs"


def test_the_tables_list_every_pass_in_order():
    section = (DOCS / "architecture.md").read_text().split("## Rewrites")[1].split("### ")[0]
    names = [each.function.__name__ for each in passes(Guards([]), None)]
    names.remove("drop_dead_units")  # the first of its two places
    assert re.findall(r"^\| `(\w+)`", section, re.M) == names


@pytest.mark.usefixtures("keras3")
def test_the_worked_example_shows_real_graphs(tmp_path, monkeypatch, capsys):
    page = (DOCS / "worked-example.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], {})
    monkeypatch.setenv("FASTINFER_DEBUG", "all")
    with open_model("two.keras") as saved:
        lowered = lower(saved, Request())
        stored = saved.read_weights(lowered.needs)
    plan_for_cpu(lowered.graph, Guards([stored[key] for key in lowered.weights]), CpuOptions(TARGETS["avx2"]))
    printed = capsys.readouterr().err
    shown = re.findall(r"^(?:%\d+|scratch0|outputs0).*", page, re.M)
    assert len(shown) > 20
    for line in shown:
        assert re.search(".*".join(map(re.escape, line.split("..."))), printed), line
