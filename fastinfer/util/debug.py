"""The switches for looking inside: FASTINFER_DEBUG and FASTINFER_SKIP_REWRITES."""

from __future__ import annotations

import os
import sys
from typing import Literal

Stage = Literal["graph", "rewrites", "schedule", "ir", "asm", "verify"]


def wants(stage: Stage) -> bool:
    return _listed("FASTINFER_DEBUG", stage)


def dump(stage: Stage, title: str, content: object) -> None:
    if wants(stage):
        print(f"=== {stage}: {title} ===\n{content}", file=sys.stderr)


def skips(rewrite: str) -> bool:
    return _listed("FASTINFER_SKIP_REWRITES", rewrite)


def _listed(variable: str, name: str) -> bool:
    return not {name, "all", "1"}.isdisjoint(os.environ.get(variable, "").replace(",", " ").split())
