"""bench/: its models, its results file and the page that is written from it."""

import numpy as np
import pytest

import fastinfer
from bench import __main__ as command
from bench import keras_costs, machine, report, store, tables
from bench.catalog import CATALOG
from bench.results import Measure, Results, Row
from fastinfer.compare.compare import Result


def row(model="tiny", batch=1, section="latency", **microseconds):
    results = [
        Result(name.replace("_", "-"), 1, median=time * 1e-6) if time else Result(name, 1, "not installed")
        for name, time in microseconds.items()
    ]
    return Row(section, model, "a net", "main", batch, 1, 5, 50_000 * batch, 1e11, results)


def results_of(*measured):
    results = Results({"CPU": "Abacus"}, {"numpy": "2.0"})
    for each in measured:
        results.add(each)
    return results


@pytest.mark.parametrize(("ours", "ratio"), [(1, "4.00"), (5, "0.80"), (None, "-")])
def test_the_ratio_is_to_the_fastest_peer(ours, ratio):
    measured = row(fastinfer=ours, fastinfer_numba=0.1, numpy=9, litert=4, openvino=None)
    (line,) = tables.summary([measured]).rows
    assert (line[5], line[-1]) == ("LiteRT", ratio)


def test_the_share_of_the_peak():
    assert row(fastinfer=1).share_of_peak("fastinfer") == pytest.approx(0.5)


def test_later_measurements_merge_into_the_file(tmp_path):
    growth = Measure("memory", "growth", 1, "MB", "")
    results_of(row(fastinfer=1), row("cnn", fastinfer=2), growth).write(tmp_path / "results.json")
    merged = Results.read(tmp_path / "results.json")
    merged.add(row(fastinfer=3))
    assert merged == results_of(row(fastinfer=3), row("cnn", fastinfer=2), growth)


def test_results_of_two_machines_are_not_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(command.store, "keep_bytecode", lambda: None)
    results_of().write(tmp_path / "results.json")
    with pytest.raises(SystemExit, match="other hardware"):
        command.main(["--output", str(tmp_path / "results.json")])


def test_the_page_lists_every_loss_and_absence():
    start = Measure("startup", "first result", 3, "times", "")
    rows = [row(fastinfer=1, litert=4), row("cnn", fastinfer=3, litert=4), row("gru", fastinfer=5, litert=4)]
    page = report.page(results_of(*rows, row("lstm", fastinfer=1, litert=4, openvino=None), start))
    losses = page.split("## Where a peer is faster")[1].split("##")[0]
    assert [name for name in ("tiny", "cnn", "gru", "lstm") if f"| {name} |" in losses] == ["gru"]
    assert "| first result | 3.00 times |" in page
    assert "| OpenVINO | lstm | not installed |" in page
    assert "| CPU | Abacus |" in page


def sweep():
    return [
        row(batch=n, section="sweep", numpy=5 + n, xla=90 + n / 2, keras_predict=9000 + 2 * n)
        for n in (1, 100, 1000, 10_000)
    ]


def test_the_sweep_shows_fixed_costs_and_where_numpy_is_overtaken():
    lines = {line[0]: line[2:] for line in keras_costs.costs(sweep()).rows}
    assert lines["tf.function with XLA"] == ["90.5", "500", "from batch 1,000"]
    assert lines["Keras predict"] == ["9,002", "2,000", "not by batch 10,000"]


def test_the_page_links_the_plots_beside_it(tmp_path):
    pytest.importorskip("matplotlib")
    report.write(results_of(row(fastinfer=1, litert=4), *sweep()), tmp_path)
    page = (tmp_path / "benchmarks.md").read_text(encoding="utf-8")
    assert [f"({plot.name})" in page for plot in tmp_path.glob("*.png")] == [True, True]


def test_the_peak_loop_runs():
    assert 0 < machine.peak_flops() < np.inf


@pytest.mark.parametrize(
    ("name", "multiply_adds"),
    [
        ("tiny", 24 * 24 + 24 * 10 + 10 * 8),
        ("cnn", 26 * 26 * 9 * 32 + 11 * 11 * 9 * 32 * 64 + 5 * 5 * 64 * 10),
        ("gru", 100 * (32 + 128) * 3 * 128),
        ("encoder", 2 * 64 * (4 * 128 * 128 + 2 * 64 * 128 + 2 * 128 * 512)),
    ],
)
def test_models_have_biases_and_the_nominal_operation_count(keras3, name, multiply_adds):
    from bench import networks

    model = networks.build(name)
    graph = fastinfer.from_keras(model)._built.lowered.graph
    assert store.count_operations(graph, [(1, *model.input_shape[1:])]) == 2 * multiply_adds
    assert all(weights.all() for weights in model.get_weights())
    assert {entry.network or entry.name for entry in CATALOG.values()} == set(networks.NETWORKS)
