"""Layouts and places, which say where a tensor's elements are in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from fastinfer.graph import dims
from fastinfer.graph import primitives as p
from fastinfer.graph.dims import Dim, Shape
from fastinfer.util.record import Record

Space = Literal["inputs", "outputs", "weights", "state", "scratch"]


class Layout(Record):
    """The dtype, shape and strides of an array, without its address."""

    dtype: str
    shape: Shape
    strides: Shape  # in elements; 0 along an axis of one element, so that equal layouts compare equal

    @staticmethod
    def of(dtype: str, shape: Sequence[Dim], strides: Sequence[Dim]) -> Layout:
        return Layout(
            dtype, tuple(shape), tuple(0 if n == 1 else s for n, s in zip(shape, strides, strict=True))
        )

    @staticmethod
    def dense(dtype: str, shape: Shape) -> Layout:
        return Layout.of(dtype, shape, [dims.size(shape[axis + 1 :]) for axis in range(len(shape))])

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def has_dense_rows(self) -> bool:
        return self.shape[-1:] in ((), (1,)) or self.strides[-1] == 1

    def broadcast_to(self, shape: Shape) -> Layout:
        return Layout.of(self.dtype, shape, (0,) * (len(shape) - len(self.shape)) + self.strides)

    def transposed(self, order: Sequence[int]) -> Layout:
        return Layout.of(self.dtype, [self.shape[i] for i in order], [self.strides[i] for i in order])

    def reshaped(self, shape: Shape) -> Layout | None:
        """The same memory under another shape, or None if no strides can describe that."""
        sizes, (steps,) = merge_axes(self.shape, [self.strides])
        if len(sizes) <= 1:
            unit = steps[0] if steps else 0
            return Layout.of(self.dtype, shape, [unit * s for s in Layout.dense(self.dtype, shape).strides])
        runs = list(zip(sizes, steps, strict=True))
        strides: list[Dim] = []
        covered: Dim = 1  # how much of the innermost run the new axes have taken so far
        for size in reversed(shape):
            if not runs and size != 1:
                return None
            strides.append(runs[-1][1] * covered if runs else 0)
            covered *= size
            if runs and covered == runs[-1][0]:
                runs.pop()
                covered = 1
        return None if runs else Layout.of(self.dtype, shape, strides[::-1])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}:{list(self.strides)}"


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes that walk the same elements, in the same order, of several arrays of one shape."""
    sizes: list[Dim] = []
    steps: list[tuple[Dim, ...]] = []
    for axis, size in enumerate(shape):
        step = tuple(each[axis] for each in strides)
        if size == 1:
            continue
        if sizes and steps[-1] == tuple(size * s for s in step):
            sizes[-1], steps[-1] = sizes[-1] * size, step
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), [tuple(step[i] for step in steps) for i in range(len(strides))]


class Buffer(Record):
    space: Space
    index: int
    nbytes: Dim


class Place(Record):
    """An array within a buffer."""

    buffer: Buffer
    offset: Dim  # in elements
    layout: Layout

    @staticmethod
    def whole(space: Space, index: int, dtype: str, shape: Shape) -> Place:
        layout = Layout.dense(dtype, shape)
        return Place(Buffer(space, index, dims.size(shape) * layout.itemsize), 0, layout)

    def view(self, op: p.View, shape: Shape) -> Place:
        own = self.layout.strides
        strides = [
            0 if axis is None else own[axis] * step for axis, step in zip(op.axes, op.steps, strict=True)
        ]
        offset = self.offset + sum(first * stride for first, stride in zip(op.start, own, strict=True))
        return Place(self.buffer, offset, Layout.of(self.layout.dtype, shape, strides))

    def part(self, start: Sequence[Dim], shape: Shape) -> Place:
        return self.view(p.View(tuple(start), tuple(range(len(shape))), (1,) * len(shape)), shape)

    def at_step(self, step: Dim) -> Place:
        """`[:, step]`"""
        batch, _, *rest = self.layout.shape
        axes = (0, *range(2, len(rest) + 2))
        return self.view(p.View((0, step, *[0] * len(rest)), axes, (1,) * len(axes)), (batch, *rest))

    def reshaped(self, shape: Shape) -> Place | None:
        layout = self.layout.reshaped(shape)
        return None if layout is None else replace(self, layout=layout)

    def __str__(self) -> str:
        return f"{self.buffer.space}{self.buffer.index}+{self.offset} {self.layout}"
