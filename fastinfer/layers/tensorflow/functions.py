"""Lowers a whole function, and answers the questions that its caller has beforehand."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from fastinfer.errors import UnsupportedError
from fastinfer.formats.tensorflow.graph import Function, Library
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.tensorflow import kernels
from fastinfer.layers.tensorflow.assertions import asserted
from fastinfer.layers.tensorflow.frames import without_frames
from fastinfer.layers.tensorflow.reach import Demand, Reach
from fastinfer.layers.tensorflow.scope import Hook, Scope
from fastinfer.layers.tensorflow.values import Changing, Table, Variable
from fastinfer.layers.tensorflow.variables import lasting
from fastinfer.lowering.call import LayerCall
from fastinfer.lowering.feeds import Text


def lower_function(
    call: LayerCall,
    function: Function,
    library: Library,
    arguments: Sequence[Any],
    hooks: Mapping[str, Hook] = MappingProxyType({}),
) -> list[Any]:
    """The function's results. An argument that nothing needs may be None.

    `hooks[op](node, operands)` gives the results of each node of that operation.
    """
    if len(arguments) != len(function.parameters):
        raise call.malformed(f"its function takes {len(function.parameters)} arguments, not {len(arguments)}")
    function, library = without_frames(function, library)
    reach = Reach(library, hooks)
    handles = {i: x for i in sorted(reach.assigned(function)) if isinstance(x := arguments[i], Variable)}
    dropped = frozenset(i for i, x in handles.items() if x.drops_writes)
    demand = _everything(function, dropped)
    found = _objections(reach, function, demand)
    if found and _objections(reach, function, demand, enters_branches=False):
        raise call.unsupported("; ".join(found))

    scope = Scope(call, reach, hooks, changing={handles[i] for i in dropped})
    streams = call.walker.noise_streams
    try:
        with lasting(scope, function, arguments, [x for x in handles.values() if x.is_state]):
            results = scope.run(function, arguments, demand)
    except UnsupportedError:
        if found:  # no constant has ruled out the branch that they are in
            raise call.unsupported("; ".join(found)) from None
        raise
    is_step = any(isinstance(x, Tensor) and x.loop for x in arguments)
    if is_step and (scope.states or call.walker.noise_streams != streams):
        raise call.unsupported("it assigns variables or draws random numbers in each step of a loop")
    for x in results:
        if isinstance(x, Changing):
            raise call.unsupported("a result depends on a variable that each call assigns")
        if not isinstance(x, Tensor | Complex | Text | Variable | Table):
            raise call.unsupported("a result is no tensor, or is made of strings that no input holds")
    if scope.assertions and not any(isinstance(x, Tensor) for x in results):
        raise call.unsupported("it has assertions, but no tensor of real numbers among its results")
    return [asserted(x, scope.assertions) if isinstance(x, Tensor) else x for x in results]


def objections(function: Function, library: Library, hooks: Collection[str] = ()) -> list[str]:
    """A line for each unknown or forbidden operation that the results or effects reach."""
    function, library = without_frames(function, library)
    idle = assigned(function, library, hooks) - influential(function, library, hooks)
    return _objections(Reach(library, hooks), function, _everything(function, frozenset(idle)))


def assigned(function: Function, library: Library, hooks: Collection[str] = ()) -> set[int]:
    """The parameters that are variables which the function may assign."""
    function, library = without_frames(function, library)
    return set(Reach(library, hooks).assigned(function))


def influential(function: Function, library: Library, hooks: Collection[str] = ()) -> set[int]:
    """The parameters that reach a result or an assertion, in this call or a later one, and not as a seed."""
    function, library = without_frames(function, library)
    reach = Reach(library, hooks, follows_seeds=False)
    dropped = reach.assigned(function)
    while (read := reach.plan(function, _everything(function, dropped)).parameters) & dropped:
        dropped -= read
    return set(read)


def _everything(function: Function, dropped: frozenset[int]) -> Demand:
    return Demand(frozenset(range(len(function.results))), dropped)


def _objections(reach: Reach, function: Function, demand: Demand, enters_branches: bool = True) -> list[str]:
    found: dict[tuple[str, str], str] = {}
    pending, seen = [(function, demand)], set[tuple[int, Demand]]()
    while pending:
        function, demand = pending.pop()
        if (id(function), demand) not in seen:
            seen.add((id(function), demand))
            for task in reach.plan(function, demand).tasks:
                pending += (
                    reach.calls(task) if enters_branches or task.node.op not in kernels.BRANCHES else []
                )
                if task.node.op not in reach.hooks and (reason := kernels.objection(task.node.op)):
                    found.setdefault((reason, task.node.origin), f"{reason} ({kernels.place_of(task.node)})")
    return list(found.values())
