"""Which nodes of a function, and of those that it calls, have to be lowered, and in which order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from fastinfer.errors import ModelFileError
from fastinfer.formats import limits
from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node
from fastinfer.layers.tensorflow import kernels
from fastinfer.layers.tensorflow.kernels import ASSERTIONS, ASSIGNMENTS, BRANCHES, CALLS, COPIES, LOOPS

# If nothing reads their results, leaving these out changes no number.
_HARMLESS = (
    "Empty", "PrintV2", "Multinomial", "RandomGamma", "RandomPoissonV2", "RandomShuffle", "RandomUniformInt",
    "Timestamp", "TruncatedNormal",
)  # fmt: skip


class Demand(NamedTuple):
    """What is asked of a function or a node."""

    results: frozenset[int]
    dropped: frozenset[int] = frozenset()  # the operands that are variables whose assignments are left out

    def after_selector(self) -> Demand:
        """For a branch, which does not get the node's first operand."""
        return Demand(self.results, frozenset(i - 1 for i in self.dropped))


class Task(NamedTuple):
    node: Node
    demand: Demand
    operands: frozenset[int]  # those that it needs


class Plan(NamedTuple):
    tasks: list[Task]  # in an order in which they can run
    parameters: frozenset[int]  # those that the tasks or the results read


class Reach:
    """Unless it `follows_seeds`, a stateless random operation counts as reading only its shape and bounds."""

    def __init__(self, library: Library, hooks: Collection[str] = (), follows_seeds: bool = True) -> None:
        self._library, self.hooks, self._follows_seeds = library, hooks, follows_seeds
        self._orders: dict[int, list[Node]] = {}  # these three go by the identity of a function
        self._plans: dict[tuple[int, Demand], Plan] = {}
        self._assigned: dict[int, frozenset[int]] = {}
        self._callers: list[Function] = []
        self._visits = 0

    def callees(self, node: Node) -> list[Function]:
        """A loop's condition and body, the branches with that for true first, or the one function called."""
        if node.op in self.hooks or node.op not in (*CALLS, *BRANCHES, *LOOPS):
            return []
        keys = ("f",) if node.op in CALLS else ("cond", "body")
        keys = ("then_branch", "else_branch") if node.op.endswith("If") else keys
        names: Any = (
            node.attributes.get("branches") if "Case" in node.op else list(map(node.attributes.get, keys))
        )
        is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
        if not names or not is_list or not all(name in self._library for name in names):
            raise malformed(node, f"the library lacks a function that it calls: {names}")
        functions = [self._library[name] for name in names]
        if any(len(each.parameters) != len(node.inputs) - (node.op in BRANCHES) for each in functions):
            raise malformed(node, "its operands do not match the parameters of a function that it calls")
        if node.op in LOOPS and [len(each.results) for each in functions] != [1, len(node.inputs)]:
            raise malformed(node, "its condition or its body has the wrong number of results")
        return functions

    def calls(self, task: Task) -> list[tuple[Function, Demand]]:
        """The functions that a task runs, each with what it asks of it."""
        node, demand, functions = task.node, task.demand, self.callees(task.node)
        if functions and node.op in LOOPS:
            return [(functions[0], demand._replace(results=frozenset([0]))), (functions[1], demand)]
        return [(each, demand.after_selector() if node.op in BRANCHES else demand) for each in functions]

    def plan(self, function: Function, demand: Demand) -> Plan:
        key = id(function), demand
        if key not in self._plans:
            with self._inside(function):
                self._plans[key] = self._plan(function, demand)
        return self._plans[key]

    def assigned(self, function: Function) -> frozenset[int]:
        """The parameters that are variables which the function may assign."""
        if id(function) not in self._assigned:
            with self._inside(function):
                handles = [edge for node in self._order(function) for edge in self._written(node)]
            positions = (parameter_behind(function, edge) for edge in handles)
            self._assigned[id(function)] = frozenset(i for i in positions if i is not None)
        return self._assigned[id(function)]

    def _written(self, node: Node) -> list[Edge]:
        if node.op in ASSIGNMENTS:
            return list(node.inputs[:1])
        return [node.inputs[i + (node.op in BRANCHES)] for f in self.callees(node) for i in self.assigned(f)]

    @contextmanager
    def _inside(self, function: Function) -> Iterator[None]:
        if any(function is caller for caller in self._callers):
            raise ModelFileError(f"the function {function.name!r} calls itself")
        self._visits += len(function.nodes)
        limits.enforce("MAX_NODES", self._visits, "The number of nodes in the functions that are called")
        limits.enforce("MAX_NESTING", len(self._callers), "The depth of calls between functions")
        self._callers.append(function)
        try:
            yield
        finally:
            self._callers.pop()

    def _order(self, function: Function) -> list[Node]:
        if id(function) not in self._orders:
            self._orders[id(function)] = _sorted_nodes(function)
        return self._orders[id(function)]

    def _plan(self, function: Function, demand: Demand) -> Plan:
        if max(demand.results, default=-1) >= len(function.results):
            raise ModelFileError(f"the function {function.name!r} has no result {max(demand.results)}")
        order, parameters = self._order(function), {name: i for i, name in enumerate(function.parameters)}
        awaited = {*function.effects, *(name for node in order for name in node.after)}
        wanted: dict[str, set[int]] = defaultdict(set)
        for i in demand.results:
            wanted[function.results[i].node].add(function.results[i].position)
        tasks: list[Task] = []
        for node in reversed(order):
            if node.name in parameters:
                continue
            may_write = demand.dropped and (node.op in ASSIGNMENTS or self.callees(node))
            handles = enumerate(node.inputs if may_write else ())
            dropped = frozenset(i for i, x in handles if parameter_behind(function, x) in demand.dropped)
            asked = Demand(frozenset(wanted.get(node.name, ())), dropped)
            if asked.results or self._has_effect(node, dropped, node.name in awaited):
                tasks.append(self._task(node, asked))
                for i in tasks[-1].operands:
                    wanted[node.inputs[i].node].add(node.inputs[i].position)
                for name in node.after if node.op != "NextIteration" else ():
                    if function.nodes[source_of(function, Edge(name)).node].op == "Switch":
                        wanted[name].add(0)  # it tells whether the node's branch is taken
        return Plan(tasks[::-1], frozenset(i for name, i in parameters.items() if name in wanted))

    def _has_effect(self, node: Node, dropped: frozenset[int], is_awaited: bool) -> bool:
        if node.op in self.hooks or node.op in _HARMLESS:
            return False
        if node.op in (*ASSERTIONS, *ASSIGNMENTS):
            return 0 not in dropped
        if calls := self.calls(Task(node, Demand(frozenset(), dropped), frozenset())):
            return any(self.plan(f, asked._replace(results=frozenset())).tasks for f, asked in calls)
        return is_awaited and kernels.objection(node.op) is not None  # nothing says what it does

    def _task(self, node: Node, demand: Demand) -> Task:
        everything = frozenset(range(len(node.inputs)))
        if node.op in self.hooks:
            return Task(node, demand, everything)
        if node.op in (*CALLS, *BRANCHES, *LOOPS):
            return self._calling_task(node, demand)
        if node.op in ("Assert", "RngReadAndSkip"):  # the other operands are for a message, or a step's size
            return Task(node, demand, everything & {0})
        if (
            node.op.startswith("FusedBatchNorm")
            and node.attributes.get("is_training")
            and demand.results == {0}
        ):
            return Task(node, demand, everything & {0, 1, 2})  # the others are the moving statistics
        if node.op == "IdentityN":
            return Task(node, demand, everything & demand.results)
        if not self._follows_seeds and node.op.startswith(("StatelessRandom", "StatelessTruncated")):
            return Task(node, demand, everything - ({1, 2, 3} if node.op.endswith("V2") else {1}))
        return Task(node, demand, everything)

    def _calling_task(self, node: Node, demand: Demand) -> Task:
        while True:
            plans = [self.plan(*each) for each in self.calls(Task(node, demand, frozenset()))]
            read = frozenset(i for plan in plans for i in plan.parameters)
            if node.op in BRANCHES:
                return Task(node, demand, frozenset([0, *(i + 1 for i in read)]))
            if node.op in CALLS:
                return Task(node, demand, read)
            if read <= demand.results:  # what one round reads, the round before must give
                return Task(node, demand, demand.results)
            demand = demand._replace(results=demand.results | read)


def source_of(function: Function, edge: Edge, through: Iterable[str] = COPIES) -> Edge:
    """The first edge that carries the same value. The function must be known to have no cycle."""
    while (node := function.nodes[edge.node]).op in through and edge.position < len(node.inputs):
        if node.name in function.parameters:
            break
        edge = node.inputs[edge.position]
    return edge


def parameter_behind(function: Function, edge: Edge) -> int | None:
    """Which parameter a handle is. A loop hands each handle on as it got it."""
    name = source_of(function, edge, (*COPIES, *LOOPS)).node
    return function.parameters.index(name) if name in function.parameters else None


def malformed(node: Node, reason: str) -> ModelFileError:
    return ModelFileError(f"the {node.op} {kernels.place_of(node)}: {reason}")


def _sorted_nodes(function: Function) -> list[Node]:
    """Those that the results and effects come from or wait for, each after its own."""
    roots = [*(edge.node for edge in function.results), *function.effects]
    for name in (*roots, *function.parameters):
        if name not in function.nodes:
            raise ModelFileError(f"the function {function.name!r} lacks its node {name!r}")
    done: dict[str, Node] = {}
    opened, parameters = set[str](), set(function.parameters)
    stack = [(name, False) for name in reversed(roots)]
    while stack:
        name, is_ready = stack.pop()
        node = function.nodes[name]
        if is_ready:
            done[name] = node
        elif name not in done:
            if name in opened:
                raise malformed(node, "it depends on its own result")
            opened.add(name)
            stack.append((name, True))
            if node.op != "NextIteration" and name not in parameters:  # that one closes a cycle by design
                earlier = [*(edge.node for edge in node.inputs), *node.after]
                stack.extend((each, False) for each in reversed(earlier))
                if missing := [each for each in earlier if each not in function.nodes]:
                    raise malformed(node, f"its input {missing[0]!r} does not exist")
    return list(done.values())
