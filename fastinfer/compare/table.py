"""Formats a comparison's results as text."""

from collections.abc import Sequence

from fastinfer.compare.compare import Result
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.text import columns, microseconds


def results_table(results: Sequence[Result]) -> str:
    """A table of the timed engines, fastest first, and then why each of the others has no time."""
    timed = sorted(((r.median, r) for r in results if r.median), key=lambda pair: pair[0])
    several_counts = len({result.threads for result in results}) > 1

    def title(result: Result) -> str:
        return ENGINES[result.engine].title + (f", threads={result.threads}" if several_counts else "")

    rows = [
        [
            title(result),
            microseconds(median),
            microseconds(result.p99) if result.p99 else "-",
            f"{median / timed[0][0]:,.2f}",
            "unchecked" if result.error is None else f"{result.error:.0e}",
            result.route or "",
        ]
        for median, result in timed
    ]
    header = ["engine", "median µs", "p99 µs", "relative", "error", "route"]
    lines = [columns([header, *rows], "<>>>><")] if rows else []
    return "\n".join(lines + [f"{title(result)}: {result.problem}" for result in results if result.problem])
