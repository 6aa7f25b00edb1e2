"""The derivatives that a caller has asked for, as further inputs and outputs of a lowered model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from fastinfer.errors import InputError, UnsupportedError
from fastinfer.graph import dims
from fastinfer.graph.graph import Graph
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import Masked
from fastinfer.lowering.feeds import Feeds, Port
from fastinfer.passes.derivatives import watching, with_gradients, with_jacobians, without_annotations
from fastinfer.util.nest import flatten

if TYPE_CHECKING:
    from fastinfer.lowering.lower import Derivative, Lowered

Named = tuple[Port, Tensor]


def derived(
    lowered: Lowered,
    derivatives: Sequence[Derivative],
    feeds: Feeds,
    fed: Sequence[Masked],
    of_layers: Mapping[str, Sequence[Named]],
) -> Lowered:
    """`fed` has the value of each input, and `of_layers` the results of the layers that a `wrt` names."""
    graph, watched = watching(lowered.graph, [x for results in of_layers.values() for _, x in results])
    remaining = iter(watched)
    layers = {name: [(port, next(remaining)) for port, _ in results] for name, results in of_layers.items()}
    inputs, outputs, values = lowered.inputs, flatten(lowered.outputs), [x.value for x in fed]
    keys = {key: flatten(part) for key, part in inputs.items()} if isinstance(inputs, dict) else {}

    for kind, wrt in derivatives:
        ports: list[Port] = flatten(inputs)
        known = list(zip(ports, values, strict=True))
        named = layers | {key: [x for x in known if x[0] in part] for key, part in keys.items()}
        sources = _sources(wrt, known, named | {port.name: [(port, x)] for port, x in known})
        results = _results(outputs, graph)
        taken, tensors = {port.name for port in (*ports, *outputs)}, [x for _, x in sources]
        if kind == "jacobian":
            _require_rows(sources)
            graph = with_jacobians(graph, tensors)
            outputs += [
                Port(_unique(f"d_{y.name}_d_{x.name}", taken), (*y.shape, *x.shape[1:]), x.dtype)
                for y, _ in results
                for x, _ in sources
            ]
            continue
        seeds = [replace(y, name=_unique(f"{y.name}_gradient", taken)) for y, _ in results]
        given = [feeds.connect(port, position).value for position, port in enumerate(seeds, len(ports))]
        graph = with_gradients(replace(graph, inputs=tuple(feeds.tensors)), tensors, given)
        inputs, values = [inputs, seeds if len(seeds) > 1 else seeds[0]], [*values, *given]
        outputs += [replace(x, name=_unique(f"{x.name}_gradient", taken)) for x, _ in sources]
    return replace(
        lowered, graph=without_annotations(graph), inputs=inputs, outputs=outputs, prepare=feeds.prepare()
    )


def _sources(wrt: Sequence[str] | None, inputs: list[Named], named: Mapping[str, list[Named]]) -> list[Named]:
    if wrt is None:
        if found := _floats(inputs):
            return found
        raise InputError("the model has no input of floats: name a layer, such as an Embedding, in wrt")
    for name in wrt:
        if name not in named:
            raise InputError(
                f"wrt: no layer has the name {name!r}, and the inputs are {[x.name for x, _ in inputs]}"
            )
        if not _floats(named[name]):
            raise InputError(f"wrt: {name!r} holds no floats, so nothing has a derivative by it")
    return [source for name in wrt for source in _floats(named[name])]


def _results(outputs: list[Port], graph: Graph) -> list[Named]:
    results = _floats(list(zip(outputs, graph.outputs, strict=True)))
    if not results:
        raise UnsupportedError("the model has no output of floats: choose a layer with load(outputs=...)")
    _require_rows(results)
    return results


def _floats(items: Sequence[Named]) -> list[Named]:
    return [(port, x) for port, x in items if isinstance(x, Tensor) and x.is_float]


def _require_rows(items: Sequence[Named]) -> None:
    for port, x in items:
        if x.shape[:1] != (dims.BATCH,):
            raise UnsupportedError(f"this derivative goes row by row, but {port.name!r} has no batch axis")


def _unique(name: str, taken: set[str]) -> str:
    candidates = (f"{name}_{number}" if number else name for number in count())
    taken.add(found := next(each for each in candidates if each not in taken))
    return found
