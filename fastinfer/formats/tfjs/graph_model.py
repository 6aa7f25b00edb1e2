"""A TensorFlow.js graph model: a frozen GraphDef in JSON, with the values of its constants in the shards."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.files import File
from fastinfer.formats.tensorflow.graph_def import GraphReader, read_signature
from fastinfer.formats.tensorflow.messages import damaged, parse_dict
from fastinfer.formats.tensorflow.program import Program, TensorSpec
from fastinfer.formats.tensorflow.signatures import by_keys, with_inputs, with_outputs
from fastinfer.formats.tensorflow.tensors import dtype_name, read_shape, stored_dtype
from fastinfer.formats.tfjs.manifest import read_manifest
from fastinfer.util.nest import flatten


def is_graph_model(document: dict[str, Any]) -> bool:
    """The topology tells, for older files do not say their `format`."""
    topology = document.get("modelTopology")
    return isinstance(topology, dict) and "node" in topology


def read_graph_model(document: dict[str, Any], file: File, closer: ExitStack, is_listed: bool) -> Program:
    """`document` is the parsed `file`. The result captures nothing: its weights are Const nodes.

    Its inputs and outputs are dicts; or if it `is_listed`, as `predict` of TensorFlow.js has them.
    """
    if document.get("modelInitializer"):
        raise UnsupportedError(f"{file.label} has lookup tables. Load the SavedModel that it was made from.")
    arrays = {array.name: array for array in read_manifest(document, file, closer)}

    def constant(node: Any) -> NDArray[Any]:
        if node.name not in arrays:
            raise ModelFileError(f"Cannot load {file.label}: its weightsManifest lacks {node.name!r}.")
        value, name = arrays[node.name].read(), dtype_name(node.attr["value"].tensor.dtype)
        dtype = stored_dtype("float32" if name == "bfloat16" else name, file.label)
        if (value.dtype.kind in "Oc" or dtype.kind == "O") and value.dtype.kind != dtype.kind:
            raise damaged(file.label, f"{node.name!r} holds {value.dtype} instead of {name}")
        return value.astype(dtype, copy=False)  # the converter narrows int64 and float64

    graph = GraphReader(parse_dict("GraphDef", document["modelTopology"], file.label), file.label, constant)
    inputs, outputs = _ports(document, graph)
    function, captured = graph.cut(
        "serving_default", list(inputs.values()), [x.name for x in outputs.values()]
    )
    if captured:
        raise UnsupportedError(f"{file.label} is not frozen: {captured[0].name!r} is a {captured[0].op}.")
    program = by_keys(graph.program(function, (), inputs, outputs))
    return _as_predict_takes(document, program, list(graph.nodes)) if is_listed else program


def _as_predict_takes(document: dict[str, Any], program: Program, nodes: list[str]) -> Program:
    """TensorFlow.js lists inputs and outputs in the file's order."""

    def listed(specs: dict[str, TensorSpec], side: str) -> Any:
        written = _written_signature(document).get(side) or nodes
        found = [specs[key] for key in dict.fromkeys(written) if key in specs]
        return found[0] if len(found) == 1 else found

    program = with_inputs(program, listed(program.inputs, "inputs"))
    outputs = listed(program.outputs, "outputs")
    match document:
        case {"userDefinedMetadata": {"structuredOutputKeys": list(keys)}}:
            if all(isinstance(key, str) for key in keys) and len(set(keys)) == len(flatten(outputs)):
                outputs = dict(zip(keys, flatten(outputs), strict=False))
    return with_outputs(program, outputs)


def _written_signature(document: dict[str, Any]) -> dict[str, Any]:
    match document:
        case {"signature": dict(written)} | {"userDefinedMetadata": {"signature": dict(written)}}:
            return written
    return {}


def _ports(
    document: dict[str, Any], graph: GraphReader
) -> tuple[dict[str, TensorSpec], dict[str, TensorSpec]]:
    """Without a signature, the inputs are the placeholders and the outputs are the nodes that none reads."""
    signature = read_signature(parse_dict("SignatureDef", _written_signature(document), graph.label))
    sources = {text.partition(":")[0] for node in graph.nodes.values() for text in node.input}
    fed = {
        x: TensorSpec(x, "", None)
        for x, node in graph.nodes.items()
        if node.op == "Placeholder" and x in sources
    }
    ends = {
        name: TensorSpec(name, "", None)
        for name, node in graph.nodes.items()
        if not {name, f"^{name}"} & sources and node.op not in ("Placeholder", "Const", "NoOp", "Assert")
    }
    inputs, outputs = (
        {key: _completed(replace(spec, name=spec.name or key), graph) for key, spec in sorted(specs.items())}
        for specs in (signature.inputs or fed, signature.outputs or ends)
    )
    if not outputs:
        raise damaged(graph.label, "its graph has no output")
    # Freezing leaves placeholders behind that only control edges read.
    return {
        key: x for key, x in inputs.items() if not x.name.startswith("unused_control_flow_input")
    }, outputs


def _completed(spec: TensorSpec, graph: GraphReader) -> TensorSpec:
    """A signature may give only the name. An output's dtype is then "", for unknown."""
    if spec.dtype not in ("", "invalid"):
        return spec
    node = graph.nodes.get(graph.edge(spec.name).node)
    if node is None or node.op != "Placeholder":
        return TensorSpec(spec.name, "", None)
    shape = read_shape(node.attr["shape"].shape) if "shape" in node.attr else None
    return TensorSpec(spec.name, dtype_name(node.attr["dtype"].type), shape)
