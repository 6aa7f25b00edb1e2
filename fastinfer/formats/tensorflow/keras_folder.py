"""A SavedModel of Keras 2 as a model: layer by layer from its config, or else as its one saved function."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

from fastinfer.errors import ModelFileError, UnsupportedError
from fastinfer.formats.architecture import Layer, Needs, Network
from fastinfer.formats.keras.config import read_network
from fastinfer.formats.keras.releases import identify_writer
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.placed_weights import PlacedOnDemand
from fastinfer.formats.stored import Binding, WeightStore
from fastinfer.formats.tensorflow import keras_objects
from fastinfer.formats.tensorflow.checkpoint import Trackable
from fastinfer.formats.tensorflow.keras_objects import KerasModel, weights_in_order
from fastinfer.formats.tensorflow.layer_objects import locate_layers, named_weights, stored_layers
from fastinfer.formats.tensorflow.program import Program, TensorSpec
from fastinfer.formats.tensorflow.saved_code import SavedCode, Writes, stub, whole_model
from fastinfer.formats.tensorflow.saved_folder import SavedFolder
from fastinfer.formats.tensorflow.signatures import numbered, only_call, with_outputs
from fastinfer.formats.tensorflow.weights_by_name import WeightsByName
from fastinfer.formats.traces import SAVED, Trace, Whole
from fastinfer.formats.writer import Writer
from fastinfer.util.nest import flatten, map_structure

# The saved function shows a Lambda's globals, and a pruned layer keeps its weights in a way of its own.
_BETTER_BY_FUNCTION = ("Lambda", "PruneLowMagnitude")
_MAKING_MASKS = ("NotEqual", "Equal", "Greater", "Any", "All")


class StaleMetadataError(ModelFileError):
    """The config describes another model than the variables belong to."""


class KerasFolder:
    def __init__(self, folder: SavedFolder, model: KerasModel, writes: Writes) -> None:
        self.folder, self.model, self._writes = folder, model, writes
        self.objects: dict[Layer, Trackable] = {}  # of the layers that `by_config` has read

    def by_config(
        self,
        edits: Sequence[Callable[[Any, Writer], None]],
        is_refused: Callable[[Layer, ModelFile], bool],
        is_replaced: Callable[[Layer], bool],
    ) -> ModelFile:
        """Layers that cannot run by their config get their saved functions, unless the user replaces them."""
        config = copy.deepcopy(self.model.config)
        writer = identify_writer(config, self.model.version, None, "tensorflow")
        for edit in edits:
            edit(config, writer)
        text, network = json.dumps(config, separators=(",", ":")), read_network(config, writer)
        self.objects = locate_layers(network, self.model.root, self.folder.label)
        named = named_weights(self.folder.checkpoint, network, self.objects)
        store: WeightStore = _DescribedWeights(named, self.folder.checkpoint.label)
        words = keras_objects.vocabularies(self.folder, self.objects)
        saved = ModelFile(text, network, writer, store, words, ExitStack())

        def needs_function(layer: Layer) -> bool:
            return is_refused(layer, saved) or (not is_replaced(layer) and self._lacks_data(layer, saved))

        units = _units(network)
        if not (wanting := [x for x in units if x in self.objects and any(map(needs_function, x.walk()))]):
            return saved
        code = SavedCode(self._writes, self._weights_of(self.model.root))
        calls = [call for x in network.walk() if isinstance(x, Network) for call in x.calls]
        trains = any(call.kwargs.get("training") is True for call in calls)
        traces = {x: found for x in wanting if (found := self._traces(self.objects[x], code, trains))}
        if not traces:
            return saved
        traced = {inner for layer in traces for inner in layer.walk()}
        store.forget(traced)
        for array in store.arrays():
            code.place(array)
        places = {x: [code.place(w.array) for w in self._weights_of(self.objects[x])] for x in traces}
        placed = PlacedOnDemand(code.weights, places, writer, store, [x for x in units if x not in traced])
        saved = ModelFile(text, network, writer, placed, words, ExitStack())
        saved.code.layers, saved.code.traces = traced, traces
        return saved

    @cached_property
    def declares_masks(self) -> bool:
        """Whether an Embedding or a Masking layer makes one, also inside a custom layer."""
        configs = [x.get("config") for x in self.model.metadata.values()]
        return any(isinstance(x, dict) and (x.get("mask_zero") or "mask_value" in x) for x in configs)

    def _lacks_data(self, layer: Layer, saved: ModelFile) -> bool:
        """Whether the layer's own lowering would miss something that the folder holds."""
        if layer.class_name in keras_objects.LOOKUP_CLASSES:
            return saved.read_vocabulary(layer) is None and not isinstance(
                layer.config.get("vocabulary"), list
            )
        if layer.class_name == "Bidirectional" and saved.writer.bidirectional_may_skip_zeroing:
            return self.declares_masks
        if layer.config.get("stateful") and layer in self.objects:
            return any(
                x.array.read().any() for x in keras_objects.recurrent_states(self.folder, self.objects[layer])
            )
        return layer.class_name in _BETTER_BY_FUNCTION or bool(layer.config.get("lora_rank"))

    def _weights_of(self, owner: Trackable) -> list[Any]:
        return [x for x in weights_in_order(self.folder, owner) or () if x.array.is_numeric]

    def _traces(self, owner: Trackable, code: SavedCode, trains: bool) -> list[Trace]:
        """Each has the arguments by name, as pairs."""
        traces = []
        with suppress(UnsupportedError):  # then the layer is refused, or runs by its config
            for program in self.folder.traces(owner, with_training=trains):
                args, kwargs = program.inputs
                names = [*program.argument_names, *map(str, range(len(args)))]
                traces.append(code.trace(program, SAVED, [*zip(names, args, strict=False), *kwargs.items()]))
        return traces

    @cached_property
    def program(self) -> Program:
        """The model's `predict`, with its inputs and outputs in their structure, and with their names.

        The default signature is the model's own code. In `__call__`, each layer is a function of its own,
        whose arguments have lost their masks, but only that one tells the structure of the outputs.
        """
        root = self.model.root
        default = self.folder.function_traces(root.find("_default_save_signature"))
        shown = self.folder.output_structure(root.find("__call__"))
        if default and isinstance(default[0].outputs, dict):
            program = only_call(default)
            if (outputs := self._structured(program.outputs, shown)) is not None:
                return with_outputs(program, outputs)
            if may_compute_masks(program):
                raise UnsupportedError(
                    f"{self.folder.label} does not say which of its outputs is which to Keras. Restore its "
                    "keras_metadata.pb, or load it with signature='serving_default'."
                )
        return only_call(self.folder.traces(root))

    def by_function(self) -> ModelFile:
        """Its layers are there to look at, with their names and weights."""
        root, program = self.model.root, self.program
        specs: list[TensorSpec] = flatten(program.inputs)
        if not all(spec.shape for spec in specs):
            raise UnsupportedError("The model has an input without a batch axis: load it with signature=.")
        code = SavedCode(self._writes, self._weights_of(root))
        if not code.weights:
            code.adopt(program, ())
        listed = root.find("keras_api", "layers") or root.find("layers")  # a subclassed model has only this
        layers = list((listed.children if listed else stored_layers(root)).values())
        layers = [x for x in layers if x in self.model.metadata]
        if self.model.metadata.get(root, {}).get("class_name") == "Sequential":  # Keras hides its input
            layers = [x for x in layers if self.model.metadata[x].get("class_name") != "InputLayer"]
        places = [[code.place(w.array) for w in self._weights_of(x)] for x in layers]
        whole = Whole([y.name for y in flatten(program.outputs)], None)
        entry = self._stub(root, [self._stub(x) for x in layers])
        writer = identify_writer({}, self.model.version or "2.4.0", None, "tensorflow")
        return whole_model(entry, program, code, whole, [x.shape or () for x in specs], writer, places)

    def _stub(self, owner: Trackable, parts: Sequence[Any] = ()) -> dict[str, Any]:
        metadata = self.model.metadata.get(owner, {})
        return stub(str(metadata.get("name", "model")), str(metadata.get("class_name", "Model")), parts)

    def _structured(self, named: Mapping[str, TensorSpec], shown: Any) -> Any:
        """The outputs of the default signature in the structure `shown`. None if their names do not tell."""
        match self.model.metadata.get(self.model.root):
            case {"config": {"output_layers": wired}}:
                ends = _ends(wired)
                shown = ends if shown is None else shown
                names = numbered(flatten(ends))
            case _:
                shown = next(iter(named.values())) if shown is None and len(named) == 1 else shown
                names = list(named) if len(named) == 1 else _path_names(shown, "")
        if sorted(names) != sorted(named) or len(names) != len(flatten(shown)):
            return None
        remaining = iter(names)
        return map_structure(lambda _: named[next(remaining)], shown)


def may_compute_masks(program: Program) -> bool:
    """A mask that nothing obeys is not among the nodes that the results need."""
    nodes = program.function.nodes.values()
    return any(x.op in _MAKING_MASKS or x.attributes.get("DstT") == "bool" for x in nodes)


def _units(network: Network) -> list[Layer]:
    """The layers that are no model and have no wrapper around them."""
    found = [
        x for layer in network.layers for x in (_units(layer) if isinstance(layer, Network) else [layer])
    ]
    return list(dict.fromkeys(found))


def _ends(wired: Any) -> Any:
    """The layers' names in the structure of a config's `output_layers`."""
    match wired:
        case [str(name), *_]:
            return name
        case {"class_name": "__tuple__", "items": list(items)}:
            return tuple(map(_ends, items))
        case dict():
            return {key: _ends(item) for key, item in wired.items()}
    return list(map(_ends, wired)) if isinstance(wired, list) else ""


def _path_names(outputs: Any, path: str) -> list[str]:
    """What Keras calls the outputs of a subclassed model: "output_1", "key", "key_2"."""
    if isinstance(outputs, dict):
        items = [(f"{path}_{key}" if path else key, outputs[key]) for key in sorted(outputs)]
    elif isinstance(outputs, list | tuple):
        items = [(f"{path or 'output'}_{i}", item) for i, item in enumerate(outputs, 1)]
    else:
        return [path]
    return [name for inner, item in items for name in _path_names(item, inner)]


class _DescribedWeights(WeightsByName):
    def _bind(self, layer: Layer, needs: Needs) -> Binding:
        try:
            return super()._bind(layer, needs)
        except ModelFileError as error:
            wanted, held = (sorted(x.shape for x in each) for each in (needs.weights, self._distinct(layer)))
            if len(wanted) != len(held) or wanted == held:  # the layer keeps them in another way
                raise UnsupportedError(str(error)) from error
            raise StaleMetadataError(
                f"The model's keras_metadata.pb was not saved together with {self._label}: {layer} should "
                f"have weights of the shapes {wanted}, not {held}. Copy the model's whole folder again."
            ) from error
