"""Matrix products in register tiles. Dense layers, attention and convolutions all come here.

A convolution is a product whose left operand is a view of windows: several axes count its rows, and
several are summed over. Nothing is copied to make it.
"""

from __future__ import annotations

from fastinfer.cpu.primitives import Tiled
from fastinfer.cpu.tuned.context import KernelContext
from fastinfer.cpu.tuned.matmul.many_rows import many_rows
from fastinfer.cpu.tuned.matmul.one_row import one_row
from fastinfer.cpu.tuned.matmul.pairs import ProductOfPairs
from fastinfer.cpu.tuned.matmul.product import Product
from fastinfer.cpu.tuned.matmul.skipping import skipping_zeros
from fastinfer.graph import dims


def tiled(ctx: KernelContext, op: Tiled) -> None:
    product = Product(ctx, op)
    rows = product.rows.count
    if dims.surely_at_least(rows, 2):
        _several_rows(product)
    elif rows == 1:
        one_row(product)
    else:
        for is_single in ctx.code.if_else(ctx.code.value(rows).equals(1)):
            if is_single:
                one_row(product)
            else:
                _several_rows(product)


def _several_rows(product: Product) -> None:
    if product.op.many_rows_skip_zeros:
        skipping_zeros(product)
    elif product.a.layout.dtype == "uint16":
        many_rows(ProductOfPairs(product.ctx, product.op))
    else:
        many_rows(product)
