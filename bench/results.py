"""What the benchmark measures, and the JSON file that holds it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from fastinfer.compare.compare import Result, fastest_peer


@dataclass(frozen=True)
class Row:
    """One model at one batch size. All its engines were timed together."""

    section: str
    model: str
    description: str
    group: str
    batch: int
    threads: int
    rounds: int
    operations: int  # of one call
    peak_flops: float  # of one core
    results: list[Result]

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.section, self.model, self.threads, self.batch

    def result(self, engine: str, threads: int | None = None) -> Result | None:
        wanted = (engine, threads or self.threads)
        return next((each for each in self.results if (each.engine, each.threads) == wanted), None)

    def seconds(self, engine: str, threads: int | None = None) -> float | None:
        result = self.result(engine, threads)
        return result.median if result else None

    @property
    def peer(self) -> Result | None:
        return fastest_peer(self.results)

    def ratio_to(self, engine: str, threads: int | None = None) -> float | None:
        """That engine's time divided by fastinfer's."""
        theirs, ours = self.seconds(engine, threads), self.seconds("fastinfer")
        return theirs / ours if theirs and ours else None

    @property
    def lead(self) -> float | None:
        """The ratio to the fastest peer."""
        return self.ratio_to(self.peer.engine) if self.peer else None

    def share_of_peak(self, engine: str) -> float | None:
        seconds = self.seconds(engine)
        return self.operations / seconds / (self.peak_flops * self.threads) if seconds else None


@dataclass(frozen=True)
class Measure:
    """A single figure, such as a start-up time or a peak of memory."""

    section: str
    title: str
    value: float | None  # None if it could not be measured
    unit: str
    detail: str  # what it was computed from, or why it is missing


@dataclass
class Results:
    hardware: dict[str, str]
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    measures: list[Measure] = field(default_factory=list)

    def add(self, new: Row | Measure) -> None:
        """Adds a measurement, in place of an earlier one of the same thing."""
        if isinstance(new, Row):
            self.rows = list({row.key: row for row in (*self.rows, new)}.values())
        else:
            self.measures = list({each.title: each for each in (*self.measures, new)}.values())

    def section(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.section == name]

    @classmethod
    def read(cls, path: Path) -> Results:
        data = json.loads(path.read_text())
        rows = [Row(**row | {"results": [Result(**each) for each in row["results"]]}) for row in data["rows"]]
        return cls(data["hardware"], data["versions"], rows, [Measure(**each) for each in data["measures"]])

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
