"""The results as tables of text, for the terminal and for the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from bench.results import Measure, Row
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


def summary(rows: Sequence[Row]) -> Table:
    header = ["Model", "Batch", "fastinfer µs", "p99", "Of peak", "Fastest peer", "µs", "p99", "Of peak"]
    return Table([*header, "Ratio"], "<>>>><>>>>", [_summary_line(row) for row in rows])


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
        f"{row.lead:.2f}" if row.lead else MISSING,
    ]


def of_files(rows: Sequence[Row]) -> Table:
    """The ratios of a folder's models to their fastest peers, in brief."""
    lines = []
    for batch in sorted({row.batch for row in rows}):
        leads = {x.model: x.lead for x in rows if (x.group, x.batch) == ("files", batch) and x.lead}
        if leads:
            lowest = (f"{name} {leads[name]:.2f}" for name in sorted(leads, key=leads.__getitem__)[:3])
            lines.append(
                [str(batch), str(len(leads)), f"{geometric_mean(leads.values()):.2f}", ", ".join(lowest)]
            )
    return Table(["Batch", "Files", "Geometric mean of the ratios", "The lowest"], ">>><", lines)


def measures(measured: Sequence[Measure]) -> Table:
    lines = [
        [
            each.title,
            MISSING if each.value is None else f"{figure(round(each.value, 2))} {each.unit}",
            each.detail,
        ]
        for each in measured
    ]
    return Table(["Measure", "Value", "From"], "<><", lines)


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
