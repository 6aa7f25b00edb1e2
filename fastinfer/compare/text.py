"""Numbers and columns for a terminal."""

import math
from collections.abc import Sequence


def figure(value: float) -> str:
    """Formats a number with at least three significant digits, and never an exponent."""
    decimals = max(2 - math.floor(math.log10(abs(value))), 0) if value else 0
    return f"{value:,.{decimals}f}"


def microseconds(seconds: float) -> str:
    return figure(seconds * 1e6)


def columns(rows: Sequence[Sequence[str]], alignments: str) -> str:
    """Lays rows out in aligned columns. `alignments` has a "<" or a ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(alignments, widths, strict=True)]
    return "\n".join("  ".join(map(format, row, formats)).rstrip() for row in rows)
