"""Which of TensorFlow's operations are lowered in this package, and which groups they form."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from fastinfer.formats.tensorflow.graph import Node
from fastinfer.layers.operations import spellings

Implementation = TypeVar("Implementation", bound=Callable[..., Any])

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
BRANCHES = ("If", "StatelessIf", "Case", "StatelessCase")
LOOPS = ("While", "StatelessWhile")
ASSIGNMENTS = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "RngReadAndSkip")
ASSERTIONS = ("Assert", "CheckNumerics", "CheckNumericsV2")
COPIES = ("Identity", "IdentityN", "PlaceholderWithDefault", "PreventGradient", "Snapshot", "StopGradient")

_RUNS_PYTHON = "it runs Python code"
_USES_FILES = "it reads or writes files"
_REASONS = {
    **dict.fromkeys(("EagerPyFunc", "PyFunc", "PyFuncStateless"), _RUNS_PYTHON),
    **dict.fromkeys(("ReadFile", "WriteFile", "MatchingFiles", "ImmutableConst"), _USES_FILES),
    **dict.fromkeys(("Save", "SaveV2", "Restore", "RestoreV2", "MergeV2Checkpoints"), _USES_FILES),
    **dict.fromkeys(("InitializeTableFromTextFile", "InitializeTableFromTextFileV2"), _USES_FILES),
    **dict.fromkeys(("Print", "PrintV2"), "it prints"),
    **dict.fromkeys(("Enter", "Exit", "LoopCond", "NextIteration"), "it is not part of a whole loop"),
    **dict.fromkeys(("CudnnRNN", "CudnnRNNV2", "CudnnRNNV3"), "export the model on a machine without a GPU"),
    **dict.fromkeys(("DecodeBase64", "DecodeImage", "DecodeJpeg", "DecodePng"), "it decodes a file's bytes"),
    **dict.fromkeys(("ParseExample", "ParseExampleV2"), "it parses serialized tf.Example records"),
    "XlaCallModule": "it holds a program of JAX. Export the model with TensorFlow as the backend of Keras",
    "Placeholder": "nothing feeds it",
}

# By name: `implementation(scope, node, *operands)`, which gives the node's result or a list of them.
KERNELS: dict[str, Callable[..., Any]] = {}
# The same for nodes that call functions: `implementation(scope, node, operands, demand)`.
CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {}


def kernel(*names: str) -> Callable[[Implementation], Implementation]:
    def register(implementation: Implementation) -> Implementation:
        for name in names:
            table = CONTROL_FLOW if name in (*CALLS, *BRANCHES, *LOOPS) else KERNELS
            assert name not in table, f"{name} is registered twice"
            table[name] = implementation
        return implementation

    return register


def objection(op: str) -> str | None:
    """Why no node of this operation can be lowered, or None."""
    if op in _REASONS:
        return f"the operation {op} is not implemented: {_REASONS[op]}"
    if op in KERNELS or op in CONTROL_FLOW:
        return None
    return spellings.objection(op, spellings.kernel_name(op))


def place_of(node: Node) -> str:
    """A node, for a message."""
    return f"node {node.name!r}" + (f", made at {node.origin}" if node.origin else "")
