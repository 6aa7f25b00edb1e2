"""Numbers as people and spreadsheets write them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "<na>", "-", "?"}
_TRUTH = {"true": 1.0, "false": 0.0}
_SPECIAL = re.compile(r"[-+]?(nan|inf|infinity)")
_GAPS = r" \u00a0\u202f'’"  # noqa: RUF001 (these only ever part thousands)
_MINUS = str.maketrans("\u2212", "-")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"(?P<grouped>[1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+)|\d+|(?=[{mark}]\d)"
    return re.compile(rf"[-+]?({whole})(?P<fraction>[{mark}]\d*)?(e[-+]?\d+)?", re.ASCII)


_BY_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _tidy(cell: str) -> str:
    return cell.strip().lower().translate(_MINUS)


def is_missing(cell: str) -> bool:
    return _tidy(cell) in _MISSING


def marks_that_fit(cell: str) -> list[str]:
    """The decimal marks with which `cell` is a number: "1,234" is one with both."""
    return [mark for mark, pattern in _BY_MARK.items() if pattern.fullmatch(_tidy(cell))]


def looks_numeric(cell: str) -> bool:
    """Also with a unit, as in "5%" or "$3", which cannot be read but is no column's name."""
    text = _tidy(cell).strip("%$€£ ")
    return text in _TRUTH or bool(_SPECIAL.fullmatch(text) or marks_that_fit(text))


def evident_mark(cells: Iterable[str]) -> str | None:
    """That of the first cell that is a number with only one."""
    fitting = (marks_that_fit(cell) for cell in cells if "." in cell or "," in cell)
    return next((marks[0] for marks in fitting if len(marks) == 1), None)


def parse(cell: str, mark: str | None, is_certain: bool) -> float | None:
    """None for a missing value. The message of a ValueError is for the user.

    Unless the user named the `mark`, the other one is never taken to part thousands where it could be
    a decimal mark: columns of one file may come from different hands.
    """
    text = _tidy(cell)
    if text in _MISSING:
        return None
    if text in _TRUTH or _SPECIAL.fullmatch(text):
        return _TRUTH[text] if text in _TRUTH else float(text)
    marks = marks_that_fit(text)
    if not marks:
        raise ValueError(f"{cell[:40]!r} is not a number")
    if mark is not None and mark not in marks:
        raise ValueError(f"{cell[:40]!r} is not a number with the decimal mark {mark!r} (see --decimal)")
    if len(marks) == 2 and ("." in text or "," in text) and not (mark and (is_certain or mark in text)):
        raise ValueError(f"{cell!r} may be a decimal or have thousands: pass --decimal . or --decimal ,")
    mark = mark or marks[0]
    return float(re.sub(f"[^-+e0-9{mark}]", "", text).replace(",", "."))
