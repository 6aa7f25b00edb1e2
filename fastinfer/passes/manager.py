"""Runs a list of passes, and shows or verifies the graph after each if FASTINFER_DEBUG asks for that."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fastinfer.graph.graph import Graph
from fastinfer.util import debug
from fastinfer.util.record import Record

Function = Callable[..., Graph | None]


class Pass(Record):
    """The call `function(graph, *arguments)`, which returns a new graph."""

    function: Function
    arguments: tuple[object, ...] = ()
    applies: bool = True
    is_required: bool = False  # FASTINFER_SKIP_REWRITES cannot leave it out
    is_variant: bool = False  # it returns None or a graph for large batches, and the old graph goes on


class Optimized(Record):
    """The graphs that come out of the passes."""

    general: Graph  # takes any number of rows. All that it computes at run time is `Fused`
    after: dict[Function, Graph]  # what each pass returned, variants included


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Optimized:
    after: dict[Function, Graph] = {}
    _inspect("graph", "as lowered", graph)
    for each in passes:
        name = each.function.__name__
        is_on = each.applies and (each.is_required or not debug.skips(name))
        if is_on and (result := each.function(graph, *each.arguments)) is not None:
            _inspect("rewrites", name, result)
            after[each.function] = result
            graph = graph if each.is_variant else result
    return Optimized(graph, after)


def _inspect(stage: debug.Stage, title: str, graph: Graph) -> None:
    debug.dump(stage, title, graph)
    if debug.wants("verify"):
        from fastinfer.graph.verify import verify

        verify(graph, title)
