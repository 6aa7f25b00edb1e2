"""How much a file may ask of the reader.

Each limit lies well above what real models need. To raise one for a file that you trust, assign to it
before loading: `fastinfer.formats.limits.MAX_WEIGHT_BYTES = 64 << 30`.
"""

from fastinfer.errors import ModelFileError

MAX_TEXT_BYTES = 64 << 20  # the config, or all the vocabularies together
MAX_JSON_DEPTH = 128  # a nested model takes three levels
MAX_NESTING = 32  # layers inside models and wrappers
MAX_NODES = 100_000  # layers, and calls once every nested model is written out at each of its uses
MAX_HDF5_OBJECTS = 500_000  # groups and datasets
MAX_GRAPH_BYTES = 2 << 30  # of a saved_model.pb, which holds the weights too if its graph is frozen
MAX_GRAPH_OBJECTS = 500_000  # the nodes, and the objects, of a SavedModel or a checkpoint
MAX_INFLATED_BYTES = 2 << 30  # what compressed weights may grow to
MAX_WEIGHT_BYTES = 16 << 30
MAX_ACTIVATION_BYTES = 8 << 30  # of one tensor for one row, with open sizes taken as 1
MAX_TABLE_ELEMENTS = 1 << 26  # of filter banks and index tables, which come from settings and not the file
# These two bound the time to compile.
MAX_OPERATIONS = 50_000
MAX_KERNELS = 2_000


def enforce(limit: str, amount: int, what: str) -> None:
    """Refuses the file if `amount`, which measures `what`, is above the limit of that name."""
    allowed = globals()[limit]
    if amount > allowed:
        raise ModelFileError(
            f"{what} is {amount:,}, above the limit of {allowed:,}. "
            f"If you trust the file, raise fastinfer.formats.limits.{limit}."
        )
