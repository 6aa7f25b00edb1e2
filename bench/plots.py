"""The report's two figures."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from bench.results import Row
from fastinfer.compare.engines import ENGINES

# Colour and marker. fastinfer is red, and Keras and TensorFlow are grey, so that the close rivals stand out.
_STYLES = {
    "fastinfer": ("#d62728", "o"),
    "fastinfer-numba": ("#f4a09c", "o"),
    "keras-predict": ("#444444", "x"),
    "keras-on-batch": ("#444444", "+"),
    "keras-call": ("#444444", "1"),
    "tf-keras": ("#aaaaaa", "<"),
    "tf-function": ("#aaaaaa", ">"),
    "xla": ("#8c564b", "*"),
    "numpy": ("#17becf", "P"),
    "litert": ("#1f77b4", "s"),
    "onnxruntime": ("#2ca02c", "^"),
    "openvino": ("#9467bd", "D"),
    "pytorch": ("#e6ab02", "v"),
}


def latency(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 1.6 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for engine in ENGINES:
        points = [(seconds, place) for place, row in enumerate(rows) if (seconds := row.seconds(engine))]
        _draw(axes, engine, points, linestyle="none")
    axes.set(xscale="log", xlabel="median time of a call (less is better)", title="Latency of one row")
    axes.xaxis.set_major_formatter(EngFormatter("s"))
    axes.set_yticks(range(len(rows)), [row.model for row in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    _finish(figure, axes, path)


def throughput(rows: Sequence[Row], path: Path) -> None:
    models = list(dict.fromkeys(row.model for row in rows))
    figure = Figure(figsize=(10, 1 + 5 * len(models)), layout="constrained")
    for model, (axes,) in zip(models, figure.subplots(len(models), squeeze=False), strict=True):
        own = [row for row in rows if row.model == model]
        for engine in ENGINES:
            points = [(row.batch, row.batch / seconds) for row in own if (seconds := row.seconds(engine))]
            _draw(axes, engine, points, linewidth=2.5 if engine == "fastinfer" else 1)
        axes.set(xscale="log", yscale="log", xlabel="batch size", ylabel="rows a second (more is better)")
        axes.set_title(f"Throughput of {model}")
        axes.set_xticks([row.batch for row in own], [f"{row.batch:,}" for row in own])
        axes.yaxis.set_major_formatter(EngFormatter())
    _finish(figure, axes, path)


def _draw(axes: Any, engine: str, points: Sequence[tuple[float, float]], **line: Any) -> None:
    if points:
        colour, marker = _STYLES[engine]
        depth = 3 if engine == "fastinfer" else 2
        xs, ys = zip(*points, strict=True)
        axes.plot(xs, ys, color=colour, marker=marker, label=ENGINES[engine].title, zorder=depth, **line)


def _finish(figure: Any, labelled_axes: Any, path: Path) -> None:
    for axes in figure.axes:
        axes.minorticks_off()
        axes.grid(color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *labelled_axes.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False
    )
    figure.savefig(path, dpi=110)
