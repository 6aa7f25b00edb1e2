"""Tells whether the first row of a table names its columns, or asks."""

from __future__ import annotations

import itertools
import re
from typing import Any

import numpy as np

from fastinfer.errors import InputError
from fastinfer.scoring.numbers import is_missing, looks_numeric, marks_that_fit, normalized
from fastinfer.scoring.parts import Request

JUDGED_COLUMNS = 256

_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")


def has_header(number: int, top: list[str], body: list[list[str]], request: Request) -> bool:
    """Whether the row `top` is a header, which has text above the columns of numbers."""
    if any(not name.isdecimal() for name in request.names() & {cell.casefold() for cell in top}):
        return True
    columns = list(itertools.islice(zip(top, *body, strict=True), JUDGED_COLUMNS))
    is_numeric = [sum(map(looks_numeric, x[1:])) * 2 > sum(map(bool, x[1:])) or not body for x in columns]
    numeric = [x for x in itertools.compress(columns, is_numeric) if not is_missing(x[0])]
    texts, labels = ([x[0] for x in numeric if looks_numeric(x[0]) == wanted] for wanted in (False, True))
    # pandas names columns 0, 1, 2, ... and leaves the cell above its index empty.
    is_counting = len(numeric) > 1 and labels == [str(i) for i in range(len(numeric))]
    if is_counting and not top[0]:
        return True
    if texts and not labels:
        are_gaps = len(set(texts)) == 1 < len(texts) or any(map(_SPREADSHEET_ERROR.fullmatch, texts))
        if not are_gaps and (body or all(port.dtype != "string" for port in request.ports)):
            return True
    elif not body:
        return False
    elif any(is_numeric) and not texts and not is_counting:
        others = [x for x, has_numbers in zip(columns, is_numeric, strict=True) if not has_numbers]
        is_named = any(map(_is_name, others)) or (not top[0] and all(row[0] for row in body))
        if not (labels and len(set(labels)) == len(labels) and (is_named or _stands_out(numeric))):
            return False
    shown = ", ".join(map(repr, top[:4])) + ", ..." * (len(top) > 4)
    if texts and labels:
        odd = min(texts, labels, key=len)[0]
        shown += f", with {odd!r} in column {top.index(odd) + 1}"
    raise InputError(f"row {number} ({shown}) may be a header or data: pass --header or --no-header")


def _is_name(column: tuple[str, ...]) -> bool:
    """Whether a column's first cell is unlike the text below, as "sample" is above "s1" and "s2"."""
    first, *rest = column
    return bool(first) and first not in rest and not all(re.search(r"\d", x) for x in column if x)


def _stands_out(columns: list[tuple[str, ...]]) -> bool:
    """Whether the first row's numbers look like years, wavelengths or such, and those below do not."""
    rows = np.array([[_value(cell) for cell in column] for column in columns]).T
    top, body, count = rows[0], rows[1:], len(columns)
    with np.errstate(all="ignore"):
        steps = np.diff(rows)
        is_ordered = (steps > 0).all(1) | (steps < 0).all(1)
        is_whole = np.array([all(map(str.isdecimal, row)) for row in zip(*columns, strict=True)])
        traits: list[Any] = [
            is_ordered & (count >= 6),
            is_ordered & (count >= 3) & np.isclose(steps, steps[:, :1], rtol=0.01).all(1),
            is_whole & ((rows >= 1900) & (rows <= 2100)).all(1),
            is_whole & is_ordered & (count >= 2 or top[0] == 0) & (not is_whole[1:].any()),
        ]
        low, high = np.fmin.reduce(body), np.fmax.reduce(body)
        is_far = len(body) > 1 and body.size >= 6 and (abs(top - low) > 10 * (high - low)).all()
    return bool(is_far or any(trait[0] and trait[1:].mean() < 0.5 for trait in traits))


def _value(cell: str) -> float:
    marks = marks_that_fit(cell)
    return float(normalized(cell, marks[0], is_certain=True) or "nan") if marks else np.nan
