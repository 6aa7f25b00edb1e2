"""TensorFlow 1's loops as While nodes.

There, each variable of a loop is a cycle of nodes: Enter, Merge, Switch, the body and NextIteration, with an
Exit on the Switch. What the loop only reads has an Enter alone. All switches share one LoopCond.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fastinfer.formats import limits
from fastinfer.formats.tensorflow.graph import Edge, Function, Library, Node
from fastinfer.layers.tensorflow.reach import malformed


def without_frames(function: Function, library: Library) -> tuple[Function, Library]:
    """The same computation. The nodes that a While replaces stay, but nothing reaches them."""
    waiting = [node for node in function.nodes.values() if node.op == "LoopCond"]
    if not waiting:
        return function, library
    frames = _Frames(dict(function.nodes), dict(library))
    while len(outer := [each for each in waiting if not frames.convert(each)]) < len(waiting):
        waiting = outer
    return function._replace(nodes=frames.nodes), frames.library


class _Frames:
    def __init__(self, nodes: dict[str, Node], library: Library) -> None:
        self.nodes, self.library = nodes, library
        self._visits = 0
        self._readers: dict[tuple[str, Edge], list[Node]] = defaultdict(list)  # by their op and last operand
        for node in nodes.values():
            if node.op in ("Switch", "Exit") and node.inputs:
                self._readers[node.op, node.inputs[-1]].append(node)

    def convert(self, test: Node) -> bool:
        """False if the loop has another one inside it, which must be converted first."""
        try:
            return self._convert(test)
        except (LookupError, ValueError) as error:
            raise malformed(test, f"its loop is not whole: {error}") from error

    def _convert(self, test: Node) -> bool:
        switches = self._readers["Switch", Edge(test.name)]
        merges = [self.nodes[each.inputs[0].node] for each in switches]
        entries, following = list[Node](), list[Node]()
        for merge in merges:
            sources = {self.nodes[edge.node].op: self.nodes[edge.node] for edge in merge.inputs}
            entries.append(sources["Enter"])
            following.append(sources["NextIteration"])
        condition = self._behind([test], merges)
        body = self._behind(following, switches)
        if any(node.op == "Exit" for node in (*condition.values(), *body.values())):
            return False

        invariants = [node for node in (condition | body).values() if node.op == "Enter"]
        entries += invariants
        for merge, switch in zip(merges, switches, strict=True):
            body[switch.name] = Node(switch.name, "IdentityN", (Edge(merge.name),) * 2, {})
        parameters = [node.name for node in (*merges, *invariants)]
        attributes = {
            "cond": self._add(f"{test.name}:cond", condition, parameters, [test]),
            "body": self._add(f"{test.name}:body", body, parameters, [*following, *invariants]),
        }
        name, after = f"{test.name}:while", tuple(each for node in entries for each in node.after)
        self.nodes[name] = Node(name, "While", tuple(node.inputs[0] for node in entries), attributes, after)
        for i, switch in enumerate(switches):
            for each in self._readers["Exit", Edge(switch.name)]:
                self.nodes[each.name] = Node(each.name, "Identity", (Edge(name, i),), {})
        return True

    def _behind(self, roots: Sequence[Node], borders: Sequence[Node]) -> dict[str, Node]:
        """The nodes from `borders` or an Enter up to `roots`."""
        found, pending = {node.name: node for node in borders}, [node.name for node in roots]
        while pending:
            node = self.nodes[pending.pop()]
            if node.name not in found:
                found[node.name] = node
                if node.op not in ("Enter", "Exit"):
                    pending += [*(edge.node for edge in node.inputs), *node.after]
        self._visits += len(found)
        limits.enforce("MAX_NODES", self._visits, "The number of nodes in loops")
        return found

    def _add(self, name: str, nodes: dict[str, Node], parameters: list[str], results: Sequence[Node]) -> str:
        nodes = nodes | {each.name: each._replace(op="Identity") for each in results}
        nodes |= {each: Node(each, "Placeholder", (), {}) for each in parameters}
        self.library[name] = Function(name, nodes, tuple(parameters), tuple(Edge(x.name) for x in results))
        return name
