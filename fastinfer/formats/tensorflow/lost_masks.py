"""Whether a Keras 2 model's masks get lost if some of its layers run by their saved functions.

Keras saves a layer's `call`, but not its `compute_mask`, and a tensor's mask does not enter a function.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

from fastinfer.errors import UnsupportedError
from fastinfer.formats.architecture import Call, Layer, Network
from fastinfer.formats.model_file import ModelFile
from fastinfer.formats.subnetwork import part_for
from fastinfer.formats.tensorflow.checkpoint import Trackable
from fastinfer.formats.tensorflow.keras_folder import KerasFolder, may_compute_masks
from fastinfer.formats.tensorflow.layer_objects import layers_within
from fastinfer.formats.traces import TENSOR
from fastinfer.util.nest import flatten

# Parts of the names of the classes whose results depend on a mask.
_OBEYING = (
    "RNN", "LSTM", "GRU", "Bidirectional", "TimeDistributed", "Attention", "Softmax", "GroupNormalization",
    "GlobalAveragePooling1D",
)  # fmt: skip


class LostMasks:
    def __init__(self, keras: KerasFolder, saved: ModelFile) -> None:
        self._keras, self._saved = keras, saved
        # A Lambda drops the mask, unless its config says otherwise.
        traced = saved.code.traces
        self._opaque = {x for x in traced if x.class_name != "Lambda" or x.config.get("mask") is not None}

    def may_matter(self) -> bool:
        """Any code may read a tensor's mask, so this is true more often than `culprit` finds a layer."""
        is_likely = self._opaque and (self._keras.declares_masks or self.culprit(None))
        return bool(is_likely) and self._computes_masks()

    def culprit(self, outputs: Sequence[str] | None) -> Layer | None:
        """A layer whose saved function would keep a mask from a layer that obeys it."""
        network = part_for(self._saved.network, outputs) if outputs else self._saved.network
        networks = (x for x in network.walk() if isinstance(x, Network)) if self._opaque else ()
        found = next(filter(None, (self._culprit_in(x, x is network) for x in networks)), None)
        return found if found and self._computes_masks() else None

    def _culprit_in(self, network: Network, is_top: bool) -> Layer | None:
        behind: dict[Call, Layer | None] = {}  # such a layer that the call's results have come through
        for call in network.calls:
            earlier = next(filter(None, map(behind.get, call.reads)), None)
            if earlier and any(map(self._obeys, call.layer.walk())):
                return earlier
            may_get_mask = not is_top or any(x.layer.class_name != "InputLayer" for x in call.reads)
            if call.layer in self._opaque and may_get_mask and self._obeys_within(call.layer):
                return call.layer
            behind[call] = earlier or next((x for x in call.layer.walk() if x in self._opaque), None)
        return None

    def _obeys(self, layer: Layer) -> bool:
        if layer not in self._saved.code.traces:
            return any(part in layer.class_name for part in _OBEYING)
        masks = [dict(trace.arguments).get("mask") for trace in self._saved.code.traces[layer]]
        return TENSOR in flatten(masks) or self._obeys_within(layer)

    def _obeys_within(self, layer: Layer) -> bool:
        """Keras's own wrappers hand the mask on as an argument."""
        metadata = self._keras.model.metadata
        inside: list[Trackable] = [] if layer.inner else layers_within(self._keras.objects[layer], metadata)
        names = [str(metadata[x].get("class_name")) for x in inside]
        return any(part in name and "Cell" not in name for name in names for part in _OBEYING)

    def _computes_masks(self) -> bool:
        with suppress(UnsupportedError):
            return may_compute_masks(self._keras.program)
        return True
