"""A SavedModel: the graph in saved_model.pb, the checkpoint in variables/ and the files in assets/."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from fastinfer.errors import InputError, ModelFileError, UnsupportedError
from fastinfer.formats import limits
from fastinfer.formats.files import File, open_inside
from fastinfer.formats.stored import enforce_budgets
from fastinfer.formats.tensorflow.checkpoint import Checkpoint, Trackable, link_objects
from fastinfer.formats.tensorflow.graph import Function, Node
from fastinfer.formats.tensorflow.graph_def import TABLE_OPS, GraphReader, called_functions, read_signature
from fastinfer.formats.tensorflow.messages import damaged, parse, refuse_stand_in
from fastinfer.formats.tensorflow.program import Capture, Program, Signature, Table, TensorSpec, Variable
from fastinfer.formats.tensorflow.structures import argument_names, read_structure
from fastinfer.formats.tensorflow.tables import THIS_TABLE, Asset, checked_table, filled_table
from fastinfer.formats.tensorflow.tensors import Shape, dtype_name, fits, read_shape, stored_dtype
from fastinfer.util.nest import flatten

DEFAULT_SIGNATURE = "serving_default"
_INIT_OP = "__saved_model_init_op"


class SavedFolder:
    """Variables are read from files that stay open until `closer` closes."""

    def __init__(self, folder: Path, closer: ExitStack) -> None:
        self.folder, self._closer = folder, closer
        file = open_inside(folder, "saved_model.pb", closer)
        self.label = file.label
        self._meta = _read_meta_graph(file)
        self._graph = GraphReader(self._meta.graph_def, self.label)
        self._saved = self._meta.object_graph_def
        self._captures: dict[Trackable | str, Capture] = {}
        self._asset_bytes = 0
        self.signatures: dict[str, Signature] = {
            name: read_signature(message)
            for name, message in sorted(self._meta.signature_def.items())
            if not name.startswith("__saved_model_")
        }

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return Checkpoint(self.folder, "variables/variables", self._closer)

    @cached_property
    def objects(self) -> list[Trackable]:
        """The object graph, root first, with the checkpoint's keys. TensorFlow 1 saved none."""
        objects = link_objects(self._saved.nodes, self.label)
        has_state = any(node.WhichOneof("kind") == "variable" for node in self._saved.nodes)
        if objects and (has_state or os.path.lexists(self.folder / "variables/variables.index")):
            if len(self.checkpoint.objects) > len(objects):
                raise self._mismatch("it has more objects")
            for saved, stored in zip(objects, self.checkpoint.objects, strict=False):
                saved.keys = stored.keys
                for name, child in stored.children.items():
                    if name not in saved.children or saved.children[name].id != child.id:
                        raise self._mismatch(f"they differ in the object {name!r}")
        return objects

    def open(self, name: str) -> File:
        return open_inside(self.folder, name, self._closer)

    def user_object(self, owner: Trackable) -> tuple[str, str]:
        """The identifier, such as "_tf_keras_layer", and the JSON that Keras kept here up to 2.5."""
        saved = self._saved.nodes[owner.id].user_object
        return saved.identifier, saved.metadata

    def signature(self, name: str | None = None) -> Program:
        """The signature of that name, or else "serving_default"."""
        key = DEFAULT_SIGNATURE if name is None else name
        if key not in self.signatures:
            choices = ", ".join(map(repr, self.signatures))
            advice = f"Choose one with signature=: {choices}." if choices else "It was saved without any."
            error = InputError if name is not None or choices else ModelFileError
            raise error(f"{self.label} has no signature {key!r}. {advice}")
        inputs, outputs = self.signatures[key].inputs, self.signatures[key].outputs
        for port, spec in (*inputs.items(), *outputs.items()):
            if not spec.name:
                raise UnsupportedError(f"{port!r} of the signature {key!r} is a sparse or ragged tensor.")
        function, captured = self._graph.cut(key, list(inputs.values()), [x.name for x in outputs.values()])
        owners = self._owners(function)
        captures = [self.capture(owners[x.name]) if x.name in owners else self._by_name(x) for x in captured]
        return self._program(function, captures, inputs, outputs)

    def traces(self, owner: Trackable, with_training: bool = False) -> list[Program]:
        """Each way in which calling a layer, a model or a `tf.Module` was traced."""
        function = owner.find("__call__") or owner.find("_default_save_signature")
        return self.function_traces(function, with_training)

    def has_call(self, owner: Trackable) -> bool:
        return any(self._trace_names(owner.find(name)) for name in ("__call__", "_default_save_signature"))

    def output_structure(self, function: Trackable | None) -> Any:
        """What a function returns outside training, or None if it was not traced."""
        name = next((name for name, _ in self._calls(function, with_training=False)), None)
        return None if name is None else read_structure(self._concrete(name).output_signature)

    def function_traces(self, function: Trackable | None, with_training: bool = False) -> list[Program]:
        programs = []
        for name, (inputs, names) in self._calls(function, with_training):
            captures = [self.capture(bound) for bound in self._bound(name)]
            outputs = read_structure(self._concrete(name).output_signature)
            programs.append(self._program(self._graph.function(name), captures, inputs, outputs, names))
        return programs

    def _calls(self, function: Trackable | None, with_training: bool) -> Iterator[tuple[str, Any]]:
        """The name of each trace, with its `(args, kwargs)` and the names of the positional parameters."""
        if function is None:
            return
        names = argument_names(self._saved.nodes[function.id].function.function_spec)
        for name in self._trace_names(function):
            match inputs := read_structure(self._concrete(name).input_signature):
                case (tuple(args), dict(kwargs)):
                    training = (dict(zip(names, args, strict=False)) | kwargs).get("training")
                    if with_training or training is not True:
                        yield name, (inputs, names)
                case _:
                    raise damaged(self.label, f"{name!r} has no arguments")

    def capture(self, owner: Trackable) -> Capture:
        """The variable, constant or table that an object is."""
        if owner not in self._captures:
            self._captures[owner] = self._new_capture(owner)
        return self._captures[owner]

    def _program(
        self, function: Function, captures: list[Capture], inputs: Any, outputs: Any, names: Any = ()
    ) -> Program:
        taken, given = (sum(isinstance(x, TensorSpec) for x in flatten(side)) for side in (inputs, outputs))
        if (taken + len(captures), given) != (len(function.parameters), len(function.results)):
            raise damaged(self.label, f"{function.name!r} does not have the tensors that it declares")
        enforce_budgets({x.array for x in captures if isinstance(x, Variable)})
        return self._graph.program(function, captures, inputs, outputs, names)

    def _mismatch(self, problem: str) -> ModelFileError:
        return ModelFileError(
            f"{self.checkpoint.label} was not saved together with {self.label}: {problem}. "
            "Copy the model's whole folder again."
        )

    # TensorFlow 2 says through its object graph what a function has captured.

    def _concrete(self, name: str) -> Any:
        if name not in self._saved.concrete_functions:
            raise damaged(self.label, f"the function {name!r} is missing")
        return self._saved.concrete_functions[name]

    def _trace_names(self, function: Trackable | None) -> list[str]:
        if function is None:
            return []
        saved = self._saved.nodes[function.id]
        bare = saved.bare_concrete_function.name
        return [bare] if bare else list(dict.fromkeys(saved.function.concrete_functions))

    def _bound(self, name: str) -> list[Trackable]:
        ids = self._concrete(name).bound_inputs
        if not all(0 <= position < len(self.objects) for position in ids):
            raise damaged(self.label, f"{name!r} captures an object that is missing")
        return [self.objects[position] for position in ids]

    def _owners(self, function: Function) -> dict[str, Trackable]:
        """The object behind each node that a call passes as a capture."""
        owners: dict[str, Trackable] = {}
        for node in function.nodes.values():
            for name in called_functions(node):
                if name in self._saved.concrete_functions:
                    pairs = zip(reversed(node.inputs), reversed(self._bound(name)), strict=False)
                    owners |= {edge.node: owner for edge, owner in pairs}
        return owners

    def _new_capture(self, owner: Trackable) -> Capture:
        saved = self._saved.nodes[owner.id]
        match saved.WhichOneof("kind"):
            case "variable":
                variable = saved.variable
                dtype, shape = dtype_name(variable.dtype), read_shape(variable.shape)
                return self._variable(variable.name, owner.variable_key, dtype, shape)
            case "constant":
                value = self._graph.node(saved.constant.name).attributes.get("value")
                if isinstance(value, np.ndarray):
                    return value
            case "resource":
                for name in self._trace_names(owner.find("_create_resource")):
                    for node in self._graph.function(name).nodes.values():
                        if node.op in TABLE_OPS:
                            return self._table_object(node, owner)
        raise UnsupportedError(
            f"A function in {self.label} uses a file or a resource that is not a variable or a lookup table."
        )

    def _variable(self, name: str, key: str | None, dtype: str, shape: Any) -> Variable:
        if key is None or key not in self.checkpoint:
            raise self._mismatch(f"it lacks the variable {name!r}")
        array = self.checkpoint.array(key)
        declared: Shape = shape if isinstance(shape, tuple) else None
        if array.dtype != stored_dtype(dtype, self.label) or not fits(declared, array.shape):
            raise self._mismatch(f"its {name!r} is {array.dtype} {array.shape} instead of {dtype} {shape}")
        return Variable(name, array)

    def _table_object(self, node: Node, owner: Trackable) -> Table:
        if node.op.startswith("Mutable"):
            return self._stored_table(node, next(iter(owner.keys.values()), "").removesuffix("-keys"))
        names = self._trace_names(owner.find("_initialize"))
        if not names:
            raise damaged(self.label, f"nothing fills the table {node.name!r}")
        function, bound = self._graph.function(names[0]), self._bound(names[0])
        values = [THIS_TABLE if x is owner else self._initial_value(x) for x in bound]
        known = dict(zip(reversed(function.parameters), reversed(values), strict=False))
        return filled_table(node, function, self._graph.library(function), known, self._open_asset)

    def _initial_value(self, owner: Trackable) -> Any:
        saved = self._saved.nodes[owner.id]
        if saved.WhichOneof("kind") == "asset":
            position = saved.asset.asset_file_def_index
            if not 0 <= position < len(self._assets):
                raise damaged(self.label, "an asset has no file")
            return Asset(self._assets[position].filename)
        return self.capture(owner) if saved.WhichOneof("kind") == "constant" else None

    def _stored_table(self, node: Node, key: str) -> Table:
        if "Dense" in node.op:
            raise UnsupportedError(
                f"The lookup table {node.name!r} is a {node.op}, which is not implemented."
            )
        columns = [self.checkpoint.array(f"{key}-{part}") for part in ("keys", "values")]
        return checked_table(node.name, *(column.read() for column in columns))

    @cached_property
    def _assets(self) -> list[Any]:
        collected = self._meta.collection_def["saved_model_assets"].any_list.value
        return list(self._meta.asset_file_def) or [parse("AssetFile", x.value, self.label) for x in collected]

    def _open_asset(self, filename: str) -> File:
        file = self.open(f"assets/{filename}")
        self._asset_bytes += file.size
        limits.enforce("MAX_TEXT_BYTES", self._asset_bytes, "The size of the vocabularies")
        return file

    # TensorFlow 1 goes by the names of nodes.

    def _by_name(self, node: Node) -> Capture:
        if self._saved.nodes:
            raise UnsupportedError(
                f"A signature in {self.label} uses {node.name!r}, such as an asset's path."
            )
        if node.name not in self._captures:
            self._captures[node.name] = self._new_by_name(node)
        return self._captures[node.name]

    def _new_by_name(self, node: Node) -> Capture:
        if node.op.startswith("Mutable"):
            return self._stored_table(node, node.name)
        if node.op in TABLE_OPS:
            return self._initialized_table(node)
        key, (whole, _, number) = node.name, node.name.rpartition("/part_")
        if key not in self.checkpoint and whole in self.checkpoint:  # a partitioned variable
            key = {str(i): part for i, part in enumerate(self.checkpoint.parts(whole))}.get(number, key)
        # Before TensorFlow 1.0, the shape of a scalar stood for an unknown one too.
        shape = node.attributes.get("shape") if node.op != "Variable" else None
        return self._variable(node.name, key, str(node.attributes.get("dtype")), shape)

    def _initialized_table(self, table: Node) -> Table:
        function, captured, assets = self._initializer
        shared_name = str(table.attributes.get("shared_name") or table.name)
        handles = [
            THIS_TABLE if str(node.attributes.get("shared_name") or node.name) == shared_name else None
            for node in captured
        ]
        known = dict(zip(function.parameters, [*assets, *handles], strict=True))
        return filled_table(table, function, self._graph.library(function), known, self._open_asset)

    @cached_property
    def _initializer(self) -> tuple[Function, list[Node], list[Asset]]:
        """What TensorFlow would run on loading, with the paths of the assets as its first parameters."""
        names = [info.name for info in self._meta.signature_def[_INIT_OP].outputs.values()]
        for collection in ("saved_model_main_op", "legacy_init_op", "table_initializer"):
            names = names or list(self._meta.collection_def[collection].node_list.value)
        assets = {asset.tensor_info.name: Asset(asset.filename) for asset in self._assets}
        fed = [TensorSpec(name, "string", ()) for name in assets]
        effects = [self._graph.edge(name).node for name in names]
        return *self._graph.cut(_INIT_OP, fed, [], effects), list(assets.values())


def _read_meta_graph(file: File) -> Any:
    limits.enforce("MAX_GRAPH_BYTES", file.size, f"The size of {file.label}")
    refuse_stand_in(file.label, file.read(0, 256))
    graphs = parse("SavedModel", file.read(0, file.size), file.label).meta_graphs
    # A module of TensorFlow 1's Hub has no tag on its graph for inference.
    serving = [x for tags in (["serve"], []) for x in graphs if list(x.meta_info_def.tags) == tags]
    if not graphs:
        raise damaged(file.label, "it holds no graph")
    if not serving and len(graphs) > 1:
        raise UnsupportedError(f"{file.label} holds several graphs, and none has just the tag 'serve'.")
    return (serving or graphs)[0]
