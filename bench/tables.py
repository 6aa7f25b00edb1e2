"""The results as tables of text, for the terminal and for the report."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.results import Check, Row
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.text import columns, figure, microseconds

MISSING = "-"


@dataclass(frozen=True)
class Table:
    header: list[str]
    alignments: str  # a "<" or a ">" for each column
    rows: list[list[str]]

    def text(self) -> str:
        return columns([self.header, *self.rows], self.alignments)

    def markdown(self) -> str:
        rule = ["---" if alignment == "<" else "--:" for alignment in self.alignments]
        lines = [[cell.replace("|", "\\|") for cell in line] for line in (self.header, rule, *self.rows)]
        return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def time_cell(seconds: float | None) -> str:
    return microseconds(seconds) if seconds else MISSING


def model_cell(row: Row) -> str:
    return row.model + (f", {row.threads} threads" if row.threads > 1 else "")


def verdict(row: Row) -> str:
    if row.ratio is None or row.lead is None:
        return "not measured"
    if row.lead < 1:
        return "loses"
    if row.target is None:
        return "wins"
    return "met" if row.ratio >= row.target else "missed"


def summary(rows: Sequence[Row]) -> Table:
    header = ["Model", "Batch", "fastinfer µs", "p99", "Of peak", "Fastest peer", "µs", "p99", "Of peak"]
    return Table([*header, "Ratio", "Target", ""], "<>>>><>>>>><", [_summary_line(row) for row in rows])


def _summary_line(row: Row) -> list[str]:
    def times(engine: str) -> list[str]:
        result, share = row.result(engine), row.share_of_peak(engine)
        if result is None or share is None:
            return [MISSING] * 3
        return [time_cell(result.median), time_cell(result.p99), f"{share:.0%}"]

    peer = row.peer
    return [
        model_cell(row),
        str(row.batch),
        *times("fastinfer"),
        *([ENGINES[peer.engine].title, *times(peer.engine)] if peer else [MISSING] * 4),
        (f"{row.ratio:.2f}" if row.ratio else MISSING)
        + (f" to {ENGINES[row.rival].title}" if row.rival else ""),
        f"{row.target:g}" if row.target else MISSING,
        verdict(row),
    ]


def checks(measured: Sequence[Check]) -> Table:
    lines = [
        [
            check.title,
            MISSING if check.value is None else f"{figure(round(check.value, 2))} {check.unit}",
            f"{'at least' if check.is_minimum else 'at most'} {check.bound:g}",
            "met" if check.is_met else "not measured" if check.value is None else "missed",
            check.detail,
        ]
        for check in measured
    ]
    return Table(["Measure", "Value", "Target", "", "From"], "<><<<", lines)


def every_engine(rows: Sequence[Row]) -> Table:
    names = [name for name in ENGINES if any(row.result(name) for row in rows)]
    lines = [
        [model_cell(row), str(row.batch), *(time_cell(row.seconds(name)) for name in names)] for row in rows
    ]
    return Table(["Model", "Batch", *(ENGINES[name].title for name in names)], "<>" + ">" * len(names), lines)


def absences(rows: Sequence[Row]) -> Table:
    models: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for result in row.results:
            if result.problem:
                models.setdefault((ENGINES[result.engine].title, result.problem), {})[row.model] = None
    lines = [[engine, ", ".join(names), problem] for (engine, problem), names in sorted(models.items())]
    return Table(["Engine", "Models", "Why there is no time"], "<<<", lines)
