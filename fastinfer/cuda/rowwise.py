"""Softmax and standardization of long rows. Each body is called by all threads of a block, for one row."""

from __future__ import annotations

import math
from typing import Any

from fastinfer.cuda.dialect import cuda
from fastinfer.graph import primitives as p
from fastinfer.kernels.bodies import Function, Index, Toolkit


def _across_block(kit: Toolkit, combine: Function, threads: int) -> Function:
    """Gives every thread the combination of all threads' values."""
    combine = kit.jit(combine)

    def reduce(value: Any, partial: Any) -> Any:
        thread, distance = cuda.threadIdx.x, threads // 2
        partial[thread] = value
        cuda.syncthreads()
        while distance:
            if thread < distance:
                partial[thread] = combine(partial[thread], partial[thread + distance])
            cuda.syncthreads()
            distance //= 2
        result = partial[0]
        cuda.syncthreads()  # before the next reduction writes there
        return result

    return kit.jit(reduce)


def _with_shared_memory(kit: Toolkit, body: Function, threads: int) -> Function:
    body, number = kit.jit(body), kit.number

    def allocating(row: Index, arrays: Any) -> None:
        body(row, arrays, cuda.shared.array(threads, number))

    return kit.jit(allocating)


def softmax(op: p.Softmax, kit: Toolkit, threads: int) -> Function:
    epilogue, zero, lowest = kit.epilogue, kit.number(0), kit.number(-math.inf)
    largest_of = _across_block(kit, lambda a, b: max(a, b), threads)  # a NaN that it misses spoils the sum
    sum_of = _across_block(kit, lambda a, b: a + b, threads)

    def body(row: Index, arrays: Any, partial: Any) -> None:
        x, largest, total = arrays[0][row], lowest, zero
        for i in range(cuda.threadIdx.x, len(x), threads):
            largest = max(largest, x[i])
        largest = largest_of(largest, partial)
        for i in range(cuda.threadIdx.x, len(x), threads):
            total += math.exp(x[i] - largest)
        total = sum_of(total, partial)
        for i in range(cuda.threadIdx.x, len(x), threads):
            epilogue(row + (i,), math.exp(x[i] - largest) / total, arrays)

    return _with_shared_memory(kit, body, threads)


def standardize(op: p.Standardize, kit: Toolkit, threads: int) -> Function:
    epilogue, number, centred, epsilon = kit.epilogue, kit.number, op.centred, kit.number(op.epsilon)
    sum_of = _across_block(kit, lambda a, b: a + b, threads)

    def body(row: Index, arrays: Any, partial: Any) -> None:
        x, mean, variance = arrays[0][row], number(0), number(0)
        if centred:
            for i in range(cuda.threadIdx.x, len(x), threads):
                mean += x[i]
            mean = sum_of(mean, partial) / number(len(x))
        for i in range(cuda.threadIdx.x, len(x), threads):
            variance += (x[i] - mean) * (x[i] - mean)
        deviation = math.sqrt(sum_of(variance, partial) / number(len(x)) + epsilon)
        for i in range(cuda.threadIdx.x, len(x), threads):
            epilogue(row + (i,), (x[i] - mean) / deviation, arrays)

    return _with_shared_memory(kit, body, threads)
