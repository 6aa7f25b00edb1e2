"""The primitives that only the tuned kernels have. `cpu/passes` makes them, and `cpu/tuned` emits them.

They stand apart from their emitters, which a model that is found in the cache never imports.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from fastinfer.cpu.tiling import Tile
from fastinfer.graph.dims import Dim, Shape, size
from fastinfer.graph.formula import Formula
from fastinfer.graph.primitives import Core, RowWise
from fastinfer.passes.attention import Attention

UNROLLED_TAPS = 7  # along the last spatial axis; neighbouring pixels then share their loads

# Of the sparse kernel
GROUP = 8  # columns go in such groups, and each has a multiple of this many weights
TILE_VECTORS = 4
STRIP, WINDOW = 16, 32  # columns and inputs
STEPS_AT_ONCE = 2  # a strip has a multiple of these


class Tiled(Core):
    """a[*batch, *rows, *depth] times panels[*batch, panel, 1 if biased + k, column].

    A third operand, if there is one, is a bias for each row. The panels' int32 words can also be
      - "bytes": four int8 weights along k. `a` then shows every fourth byte, and the sums are int32.
      - "bfloat16": the weights of one lane in two neighbouring vectors. The bias stays float32, in two rows.
        `a` is float32; or, for the CPU's dot product, an even number of bfloat16 held as uint16.

    Columns that fill vectors badly get `fold` lanes each, for that many neighbouring k. Those are then one
    more, last axis of `a`, and the lanes of a column are added up at the end.
    """

    tile: Tile
    batch_axes: int
    depth_axes: int
    biased: bool  # row 0 of each panel is the bias
    words: Literal["bytes", "bfloat16"] | None = None
    fold: int = 1
    can_negate: bool = False  # no byte among the weights is -128
    groups: int = 1  # if more, they are the only batch axis, which the result has within its last
    streams_weights: bool = False  # the panels follow one another in memory, and are likely not in cache
    one_row_skips_zeros: bool = False  # many elements of `a` may be zero, and all weights are finite
    many_rows_skip_zeros: bool = False  # likewise
    loop_step: Dim = 0  # in a loop, odd steps take the panels backwards, as the last are still in cache

    def sizes(self) -> Shape:
        return (self.loop_step,)

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return operands[1][-2] * self.fold


class Depthwise(Core):
    """A `Conv` with one filter for each channel.

    The weights are [vector of channels, 1 + tap, lane], where the first row of each is the bias.
    """

    window: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return operands[1][-2]


class ExpandDepthwise(Core):
    """A product that widens the channels, and the depthwise convolution after it.

    The operands are those of `product`, on [batch, line, pixel, ...], and then the depthwise weights.
    """

    product: Tiled  # its panels are all whole
    activation: Formula
    padding: tuple[int, int]  # lines of zeros above the wide image, and pixels to its left
    padded_width: int
    depthwise: Depthwise

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return operands[1][-2] * size(self.depthwise.strides) + operands[2][-2]


class Attend(Attention):
    """An attention whose terms are [..., key, query]."""


class Hadamard(RowWise):
    """Each `size` neighbours of the last axis times Hadamard's matrix, in Sylvester's order."""

    size: int


class ToTiles(Core):
    """x[*rows, k] as [tile, k, row within it]. The last row fills up the last tile."""


class CountNonFinite(Core):
    """The number of infinities and NaNs in each row: from x[*rows, k] to result[*rows, 1]."""


class Sparse(Core):
    """A product with a matrix of which only the weights that are not zero are stored.

    The operands: x; its tiles; where each column starts; each weight's k; the weights; the bias; and
    `CountNonFinite` of x.

    `in_windows` adds: where each strip starts; and of each step, its window's first k, its picks and weights.
    """

    in_windows: bool = False

    def depth(self, shape: Shape, operands: Sequence[Shape]) -> Dim:
        return 2 * operands[3][0] // shape[-1]


class InputTransform(Core):
    """Winograd's first transform: tiles[*where, row, column, channel] as [point, *where, channel]."""


class OutputTransform(Core):
    """Winograd's last transform, of points[point, batch, any slice, tile row, tile column, channel].

    The operands are the `Energies`, the points, the input, its `weighting`, the filters, and a bias if any.
    """

    tile: tuple[int, int]  # its rows and columns of results


class Energies(Core):
    """The energy of each pixel: from image[..., row, column, channel] and its `weighting`.

    A third operand, the points, is not read. Coming after them, this small result leaves them the large
    slot of scratch memory that was freed last, and is still in cache.
    """
