"""The sizes of blocks and tiles, and which kernels they apply to."""

from fastinfer.util.record import Record


class Tuning(Record):
    """Sizes that are reasoned from the limits of the hardware, not measured on it."""

    threads: int = 256  # in a block; a power of 4, since a matmul's block is square
    max_blocks: int = 1 << 16  # of a plain kernel, whose threads then take several elements each
    tile_depth: int = 16
    thread_tiles: tuple[int, ...] = (2, 4, 8)  # a thread's square of results; each side twice the last
    long_row: int = 128  # from here on, a softmax or a normalisation takes a block for each row
    on_chip_rows: int = 16  # the most that one block takes through a whole small network
    on_chip_bytes: int = 40 << 10  # of the 48 KiB of shared memory that every GPU gives a block
    on_chip_work: int = 1 << 15  # multiply-adds for a row; more is better done by tiles
    on_chip_arrays: int = 100  # that such a network's steps touch; its time to compile grows faster than they
    formula_operands: int = 16  # in one kernel, for the same reason
    step_work: int = 1 << 20  # multiply-adds for a row's time step, up to which a loop is one launch
    staged_bytes: int = 32 << 20  # copied to and from the GPU at a time
    kept_shapes: int = 128  # that a stream keeps its graphs for
    kept_launches: int = 1 << 15  # in all those graphs together


DEFAULT = Tuning()
