"""Where Keras's time goes, worked out from one model's sweep over batch sizes."""

from collections.abc import Sequence

from bench.results import Row
from bench.tables import MISSING, Table
from fastinfer.compare.engines import ENGINES
from fastinfer.compare.text import figure, microseconds

_WORK_OF_A_CALL = {
    "keras-predict": "builds a `tf.data` pipeline and callbacks, then runs the traced graph",
    "keras-call": "runs each layer's Python, and dispatches each operation by itself",
    "tf-keras": "checks the arrays in Python, then runs the graph in a session",
    "keras-on-batch": "converts the arguments, then runs the traced graph",
    "tf-function": "binds the arguments, then runs the graph operation by operation",
    "xla": "binds the arguments, then runs one compiled program",
    "numpy": "makes one to five NumPy calls for each layer",
    "fastinfer": "makes one native call",
}


def costs(sweep: Sequence[Row]) -> Table:
    """`sweep` is in order of batch size."""
    smallest, largest = sweep[0], sweep[-1]
    lines = []
    for engine, work in _WORK_OF_A_CALL.items():
        first, last = smallest.seconds(engine), largest.seconds(engine)
        if first and last:
            per_row = (last - first) / (largest.batch - smallest.batch)
            overtakes = MISSING if engine == "numpy" else _overtaking(sweep, engine)
            slope = figure(per_row * 1e9) if per_row > 0 else "lost in the noise"
            lines.append([ENGINES[engine].title, work, microseconds(first), slope, overtakes])
    header = ["Way to call", "Each call", f"µs at batch {smallest.batch}", "ns for each further row"]
    return Table([*header, "Faster than NumPy"], "<<>><", lines)


def _overtaking(sweep: Sequence[Row], engine: str) -> str:
    """The batch size from which the engine stays ahead."""
    pairs = [(row.batch, row.seconds(engine), row.seconds("numpy")) for row in sweep]
    ahead = {batch: own < numpy for batch, own, numpy in pairs if own and numpy}
    if not ahead:
        return MISSING
    last_behind = max((batch for batch, is_ahead in ahead.items() if not is_ahead), default=0)
    later = [batch for batch in ahead if batch > last_behind]
    return f"from batch {later[0]:,}" if later else f"not by batch {last_behind:,}"
