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
    is_odd: bool
    batch: int
    threads: int
    rounds: int
    target: float | None
    rival: str | None  # the engine that the target refers to, if not the fastest peer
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

    @property
    def ratio(self) -> float | None:
        """The ratio that the target refers to."""
        return self.ratio_to(self.rival) if self.rival else self.lead

    def share_of_peak(self, engine: str) -> float | None:
        seconds = self.seconds(engine)
        return self.operations / seconds / (self.peak_flops * self.threads) if seconds else None


@dataclass(frozen=True)
class Check:
    """A single figure and the bound that it should keep."""

    section: str
    title: str
    value: float | None  # None if it could not be measured
    bound: float
    is_minimum: bool
    unit: str
    detail: str  # what it was computed from, or why it is missing

    @property
    def is_met(self) -> bool:
        if self.value is None:
            return False
        return self.value >= self.bound if self.is_minimum else self.value <= self.bound


@dataclass
class Results:
    hardware: dict[str, str]
    versions: dict[str, str]
    rows: list[Row] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def add(self, new: Row | Check) -> None:
        """It takes the place of an earlier measurement of the same thing."""
        if isinstance(new, Row):
            self.rows = list({row.key: row for row in (*self.rows, new)}.values())
        else:
            self.checks = list({check.title: check for check in (*self.checks, new)}.values())

    def section(self, name: str) -> list[Row]:
        return [row for row in self.rows if row.section == name]

    @classmethod
    def read(cls, path: Path) -> Results:
        data = json.loads(path.read_text())
        rows = [Row(**row | {"results": [Result(**each) for each in row["results"]]}) for row in data["rows"]]
        return cls(data["hardware"], data["versions"], rows, [Check(**check) for check in data["checks"]])

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")
