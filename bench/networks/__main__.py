"""`python -m bench.networks FOLDER...` writes model.keras into folders that are named after models."""

import sys
from pathlib import Path

from bench.networks import build

for folder in map(Path, sys.argv[1:]):
    folder.mkdir(parents=True, exist_ok=True)
    build(folder.name).save(folder / "unfinished.keras")
    (folder / "unfinished.keras").replace(folder / "model.keras")
