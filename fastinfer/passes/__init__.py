"""Rewrites that make a graph faster and keep its meaning, in the order in which they run."""

from __future__ import annotations

from collections.abc import Callable

from fastinfer.graph.graph import Graph
from fastinfer.passes.dead_units import drop_dead_units
from fastinfer.passes.encodings import gather_encodings
from fastinfer.passes.fold import fold_affine_after, fold_affine_before
from fastinfer.passes.fuse import fuse, one_kernel_each
from fastinfer.passes.guards import Guards
from fastinfer.passes.heads import join_heads
from fastinfer.passes.recognize import recognize
from fastinfer.passes.simplify import lift_requirements, share_equal, simplify
from fastinfer.util import debug

__all__ = ["REWRITES", "Guards", "optimize"]

Rewrite = Callable[[Graph, Guards], Graph]

REWRITES: list[Rewrite] = [
    recognize,
    gather_encodings,
    simplify,
    share_equal,
    fold_affine_after,
    fold_affine_before,
    drop_dead_units,
    fuse,
    join_heads,
]


def optimize(graph: Graph, guards: Guards, quantize: Rewrite | None = None) -> Graph:
    """In the result, everything that computes at run time is `Fused`."""
    debug.dump("graph", "as lowered", graph)
    graph = lift_requirements(graph)
    for rewrite in REWRITES:
        if rewrite is fold_affine_before and quantize is not None:
            # Features that share one scale must be rounded after their normalisation, not before it.
            graph = quantize(_apply(drop_dead_units, graph, guards), guards)
        graph = _apply(rewrite, graph, guards)
    return one_kernel_each(graph)


def _apply(rewrite: Rewrite, graph: Graph, guards: Guards) -> Graph:
    if not debug.skips(rewrite.__name__):
        graph = rewrite(graph, guards)
        debug.dump("rewrites", rewrite.__name__, graph)
    return graph
