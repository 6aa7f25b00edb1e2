"""Parses numbers as people and spreadsheets write them."""

from __future__ import annotations

import re

from fastinfer.scoring.parts import ENCODING_ADVICE, is_undecoded

_MISSING = {"", "na", "n/a", "#n/a", "null", "none", "<na>", "-", "?"}
_TRUTH = {"true": "1", "false": "0"}
_SPECIAL = re.compile(r"[-+]?(nan|inf|infinity)")
_GAPS = r" \u00a0\u202f'\u2019"  # these only ever part thousands
# A typographic minus, and the no-break space and apostrophe of Windows code pages, as undecoded bytes.
_RESPELLED = str.maketrans("\u2212\udca0\udc92", "- '")


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    whole = rf"[1-9]\d{{0,2}}([{other}{_GAPS}]\d{{3}})+|\d+|(?=[{mark}]\d)"
    return re.compile(rf"[-+]?({whole})([{mark}]\d*)?(e[-+]?\d{{1,9}})?", re.ASCII)


_BY_MARK = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def _tidy(cell: str) -> str:
    return cell.translate(_RESPELLED).strip().lower()


def is_missing(cell: str) -> bool:
    return _tidy(cell) in _MISSING


def marks_that_fit(cell: str) -> list[str]:
    """The decimal marks with which `cell` is a number: "1,234" is one with both."""
    text = _tidy(cell)
    return [mark for mark, pattern in _BY_MARK.items() if pattern.fullmatch(text)]


def looks_numeric(cell: str) -> bool:
    """Whether a cell is a number, or one with a unit such as "5%", and so is no column's name."""
    text = _tidy(cell).strip("%$€£ ")
    return text in _TRUTH or bool(_SPECIAL.fullmatch(text) or marks_that_fit(text))


def normalized(cell: str, mark: str | None, is_certain: bool) -> str | None:
    """The number as Python writes it, or None for a missing one. A ValueError's message is for the user.

    Unless the user named the `mark`, the other one is never taken to part thousands where it could be
    a decimal mark: columns of one file may come from different hands.
    """
    text = _tidy(cell)
    if text in _MISSING:
        return None
    if text in _TRUTH or _SPECIAL.fullmatch(text):
        return _TRUTH.get(text, text)
    marks = marks_that_fit(text)
    if not marks and is_undecoded(cell):
        raise ValueError(f"{cell[:40]!r} is not a number in UTF-8. {ENCODING_ADVICE}")
    if not marks:
        raise ValueError(f"{cell[:40]!r} is not a number")
    if mark is not None and mark not in marks:
        raise ValueError(f"{cell[:40]!r} is not a number with the decimal mark {mark!r} (see --decimal)")
    if len(marks) == 2 and ("." in text or "," in text) and not (mark and (is_certain or mark in text)):
        raise ValueError(f"{cell!r} may be a decimal or have thousands: pass --decimal . or --decimal ,")
    return re.sub(f"[^-+e0-9{mark or marks[0]}]", "", text).replace(",", ".")
