"""How `fastinfer predict` grows with its table:  python -m bench.scoring"""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.store import PROJECT
from fastinfer.benchmark.text import columns

_BLOCK_ROWS = 10_000
_BLOCKS = {"csv": 10, "parquet": 10, "npy": 10, "jsonl": 3}  # in the smaller table


def write_table(path: Path, blocks: int) -> None:
    pixels = np.random.default_rng(0).integers(0, 17, (_BLOCK_ROWS, 64))
    if path.suffix == ".npy":
        np.save(path, np.tile(pixels.astype("float32"), (blocks, 1)))
    elif path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        table = pa.table({f"p{i}": np.tile(column, blocks) for i, column in enumerate(pixels.T)})
        pq.write_table(table, path)
    else:
        lines = [
            json.dumps(row) if path.suffix == ".jsonl" else ",".join(map(str, row)) for row in pixels.tolist()
        ]
        path.write_text(("\n".join(lines) + "\n") * blocks)


def score(path: Path) -> tuple[float, float]:
    """The command's processor seconds and peak resident MiB, when it writes the format that it reads."""
    command = ["-m", "fastinfer", "predict", PROJECT / "examples" / "digits.keras", path, "--threads", "1"]
    command += ["-o", path.with_stem("scores")]
    child = os.posix_spawn(sys.executable, [sys.executable, *map(str, command)], os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"scoring {path} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    rows = [["format", "rows", "seconds", "MiB"]]
    # Another process writes the tables, because a child's peak memory starts from its parent's.
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        for kind, smaller in _BLOCKS.items():
            for blocks in (smaller, 10 * smaller):
                writer.submit(write_table, path := Path(folder) / f"table.{kind}", blocks).result()
                seconds, memory = score(path)
                rows.append([kind, f"{blocks * _BLOCK_ROWS:,}", f"{seconds:.1f}", f"{memory:.0f}"])
    print(columns(rows, "<>>>"))


if __name__ == "__main__":
    main()
