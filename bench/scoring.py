"""`fastinfer predict` beside a script that reads the same table with pyarrow:  python -m bench.scoring"""

import json
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bench.store import PROJECT
from fastinfer.compare.text import columns

_MODEL = PROJECT / "examples" / "digits.keras"
_BLOCK_ROWS, _BLOCKS, _TURNS = 10_000, 30, 3
_CONVERSIONS = [("csv", "csv"), ("csv", "parquet"), ("jsonl", "parquet"), ("parquet", "parquet")]

_BY_HAND = """
import sys
import fastinfer, numpy as np, pyarrow as pa

model, source, target = sys.argv[1:]
if source.endswith("csv"):
    from pyarrow.csv import read_csv as read
elif source.endswith("jsonl"):
    from pyarrow.json import read_json as read
else:
    from pyarrow.parquet import read_table as read
if target.endswith("csv"):
    from pyarrow.csv import write_csv as write
else:
    from pyarrow.parquet import write_table as write
x = np.stack([column.to_numpy() for column in read(source).columns], axis=1, dtype="float32")
y = fastinfer.load(model, threads=1).predict(x, verbose=0)
write(pa.table({f"digit_{i}": column for i, column in enumerate(y.T)}), target)
"""


def write_table(path: Path) -> None:
    pixels = np.random.default_rng(0).integers(0, 17, (_BLOCK_ROWS, 64))
    names = [f"p{i}" for i in range(64)]
    if path.suffix == ".parquet":
        import pyarrow as pa
        import pyarrow.parquet as pq

        pq.write_table(pa.table(list(np.tile(pixels.T, _BLOCKS)), names), path)
    elif path.suffix == ".jsonl":
        lines = (json.dumps(dict(zip(names, row, strict=True))) + "\n" for row in pixels.tolist())
        path.write_text("".join(lines) * _BLOCKS)
    else:
        lines = (",".join(map(str, row)) + "\n" for row in pixels.tolist())
        path.write_text(",".join(names) + "\n" + "".join(lines) * _BLOCKS)


def cost(*arguments: object) -> tuple[float, float]:
    """The processor seconds and peak resident MiB of Python with these arguments."""
    child = os.posix_spawn(sys.executable, [sys.executable, *map(str, arguments)], os.environ)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    rows = [["from", "to", "seconds", "MiB", "by hand: seconds", "MiB"]]
    # Another process writes the tables, because a child's peak memory starts from its parent's.
    with TemporaryDirectory() as folder, ProcessPoolExecutor(1) as writer:
        for kind, result in _CONVERSIONS:
            source, target = Path(folder) / f"table.{kind}", Path(folder) / f"scores.{result}"
            writer.submit(write_table, source).result()
            command = ["-m", "fastinfer", "predict", _MODEL, source, "--threads", "1", "-o", target]
            turns = [(cost(*command), cost("-c", _BY_HAND, _MODEL, source, target)) for _ in range(_TURNS)]
            least = [min(costs) for costs in zip(*turns, strict=True)]
            rows.append(
                [kind, result, *(x for seconds, mib in least for x in (f"{seconds:.2f}", f"{mib:.0f}"))]
            )
    print(columns(rows, "<<>>>>"))


if __name__ == "__main__":
    main()
