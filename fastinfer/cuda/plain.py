"""Runs the CPU's plain kernels on a GPU, with a thread for each index."""

from __future__ import annotations

from fastinfer.cuda.source import Source
from fastinfer.cuda.steps import Stage
from fastinfer.cuda.tuning import Tuning
from fastinfer.graph import dims
from fastinfer.graph.dims import Dim
from fastinfer.kernels import domain_rank, identity
from fastinfer.schedule.program import Launch

GRID = "cuda.grid(1)", "cuda.gridsize(1)"  # a thread's first index, and the step to its next


def domain(launch: Launch) -> dims.Shape:
    shape = launch.kernel.result.shape
    return shape[: domain_rank(launch.kernel.op, len(shape))]


def write_loop(source: Source, launch: Launch, first: str, step: str, stop: str) -> None:
    """Writes a loop in which a thread takes every `step`th index of the launch's domain."""
    shape, arrays = domain(launch), source.arrays(launch)
    index = f"{source.function('unravel', len(shape))}(number, {source.sizes(shape)})"
    with source.counting("number", first, stop, step):
        source.line(f"{source.function('plain', *identity(launch.kernel))}({index}, {arrays})")


def blocks_for(count: Dim, tuning: Tuning) -> Dim:
    return dims.minimum(dims.ceil_div(count, tuning.threads), tuning.max_blocks)


def plain_stage(launch: Launch, tuning: Tuning, kind: str = "plain") -> Stage:
    source, count = Source(), dims.size(domain(launch))
    write_loop(source, launch, *GRID, source.size(count))
    return Stage.of(kind, [launch], source, blocks_for(count, tuning))
