"""Lowers the nodes of a function one by one, and keeps what they change on the way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from fastinfer.errors import FastInferError, UnsupportedError
from fastinfer.formats import Writer, limits
from fastinfer.formats.tensorflow.graph import Edge, Function, Node
from fastinfer.graph.tensor import Tensor
from fastinfer.layers.common.fourier import Complex
from fastinfer.layers.operations import spellings
from fastinfer.layers.tensorflow import kernels
from fastinfer.layers.tensorflow.assertions import Assertion
from fastinfer.layers.tensorflow.gradients import with_its_gradient
from fastinfer.layers.tensorflow.kernels import CALLS, COPIES, kernel
from fastinfer.layers.tensorflow.reach import Demand, Reach, Task, malformed
from fastinfer.layers.tensorflow.tokens import is_ragged, on_ragged
from fastinfer.layers.tensorflow.values import Absorbing, Changing, Refusal, Untaken, Variable
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.dtypes import HALVES
from fastinfer.lowering.feeds import Text
from fastinfer.util.nest import flatten

if TYPE_CHECKING:
    from fastinfer.layers.tensorflow.steps import Steps

Hook: TypeAlias = Callable[[Node, list[Any]], Sequence[Any]]

_TENSORFLOW = Writer((2, 15, 0), "tensorflow")  # for the files of this Keras, the table follows TensorFlow
_SEEDED = ("StatelessRandomUniform", "StatelessRandomNormal")


@dataclass
class Scope:
    call: LayerCall
    reach: Reach
    hooks: Mapping[str, Hook]
    changing: set[Variable]  # those whose assignments are dropped
    states: dict[Variable, Tensor] = field(default_factory=dict)  # the present value of each
    assertions: list[Assertion] = field(default_factory=list)
    steps: Steps | None = None  # of the scan whose body is being lowered
    is_certain: bool = True  # False where values decide whether TensorFlow would run the nodes at all
    complements: dict[Tensor, Tensor] = field(default_factory=dict)  # from each erfc(x) to its x
    nodes: int = 0

    def run(self, function: Function, arguments: Sequence[Any], demand: Demand) -> list[Any]:
        """The function's results, with None for those that are not asked for."""
        tasks = self.reach.plan(function, demand).tasks
        self.nodes += len(tasks) + 1
        limits.enforce("MAX_NODES", self.nodes, "The number of nodes once all calls are written out")
        made: dict[str, Any] = {name: [x] for name, x in zip(function.parameters, arguments, strict=True)}

        def value(edge: Edge) -> Any:
            results = made[edge.node]
            if isinstance(results, Absorbing):
                return results
            if not 0 <= edge.position < len(results) or results[edge.position] is None:
                raise malformed(function.nodes[edge.node], f"its result {edge.position} has no value")
            return results[edge.position]

        for task in tasks:
            operands = [value(x) if i in task.operands else None for i, x in enumerate(task.node.inputs)]
            # In TensorFlow 1, a branch's constants and effects wait for the output of its Switch.
            is_untaken = any(isinstance(made.get(name), Untaken) for name in task.node.after)
            made[task.node.name] = Untaken() if is_untaken else self._lower(task, operands)
        return [value(edge) if i in demand.results else None for i, edge in enumerate(function.results)]

    def _lower(self, task: Task, operands: list[Any]) -> Any:
        node = task.node
        if node.op in self.hooks:
            if any(isinstance(x, Absorbing) for x in operands):
                return next(x for x in operands if isinstance(x, Absorbing))
            return list(self.hooks[node.op](node, operands))
        try:
            if reason := kernels.objection(node.op):
                raise Refusal(reason)
            if node.op in kernels.CONTROL_FLOW:
                return kernels.CONTROL_FLOW[node.op](self, node, operands, task.demand)
            results = self.apply(node, operands)
            return [with_its_gradient(node, y) for y in results] if isinstance(results, list) else results
        except Refusal as refusal:
            raise self.call.unsupported(f"{node.op}: {refusal} ({kernels.place_of(node)})") from None
        except FastInferError:
            raise
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            # A graph may come from anyone, so an attribute may have any type and any value.
            reason = f"its operands or attributes make no sense: {error}"
            raise self.call.malformed(str(malformed(node, reason))) from error

    def apply(self, node: Node, operands: list[Any]) -> Any:
        """The results of a node that calls no function: a list, or one `Absorbing` for them all."""
        for x in operands:
            is_seed = isinstance(x, Changing) and node.op.startswith(_SEEDED)
            if isinstance(x, Absorbing) and not is_seed and node.op not in ("IdentityN", "Merge"):
                if isinstance(x, Changing) and node.op in (*kernels.ASSERTIONS, *kernels.ASSIGNMENTS):
                    raise Refusal("it depends on a variable that each call assigns")
                return x
        if node.op not in COPIES and any(map(is_ragged, operands)):
            return on_ragged(self, node, operands)
        if node.op not in kernels.KERNELS:
            return self.by_table(node, *operands)
        results = kernels.KERNELS[node.op](self, node, *operands)
        return results if isinstance(results, list) else [results]

    def by_table(self, node: Node, *operands: Any) -> list[Any]:
        """Lower a node by the table of operations."""
        given = [self.read(x) if isinstance(x, Variable) else x for x in operands]
        if not all(isinstance(x, Tensor | Complex | Text) for x in given):
            what = "constant strings" if any(isinstance(x, np.ndarray) for x in given) else "these operands"
            raise Refusal(f"it is not implemented for {what}")
        half = node.attributes.get("T") if node.attributes.get("T") in HALVES else None
        call = replace(self.call, rules=_TENSORFLOW, half=half, integers=None, masks=())
        strings = call.walker.stand_ins if any(isinstance(x, Text) for x in given) else None
        given = [strings.tensor_for(x) if strings and isinstance(x, Text) else x for x in given]
        try:
            results = flatten(spellings.apply_kernel(call, node.op, given, node.attributes))
            results = [y.value if isinstance(y, Masked) else y for y in results]
            return [strings.value_of(call, y) for y in results] if strings else results
        except UnsupportedError as error:
            raise Refusal(str(error).removeprefix(f"{call.layer}: ")) from error

    def read(self, variable: Variable) -> Tensor | Changing:
        return Changing() if variable in self.changing else self.states.get(variable, variable.tensor)


@kernel(*CALLS)
def inline(scope: Scope, node: Node, operands: list[Any], demand: Demand) -> list[Any]:
    [function] = scope.reach.callees(node)
    return scope.run(function, operands, demand)


@kernel("NoOp", *COPIES)
def copy(scope: Scope, node: Node, *operands: Any) -> list[Any]:
    return list(operands)
