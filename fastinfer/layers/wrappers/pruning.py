"""The wrapper that tensorflow-model-optimization puts around each layer that it prunes."""

from __future__ import annotations

from typing import Any

from fastinfer.formats import OtherLayout, WeightSpec
from fastinfer.graph.tensor import Tensor
from fastinfer.lowering.call import LayerCall, Masked
from fastinfer.lowering.registry import layer
from fastinfer.util.nest import flatten, map_structure

_PRUNED_WEIGHTS = ("kernel", "recurrent_kernel", "pointwise_kernel", "embeddings")
_TRAINING_KEYS = ("pruning_schedule", "block_size", "block_pooling_type")


@layer("PruneLowMagnitude", ignores=_TRAINING_KEYS, note="tensorflow-model-optimization's wrapper")
def prune_low_magnitude(call: LayerCall, *args: Any, **keywords: Any) -> Any:
    [inner] = call.layer.inner["layer"]
    if any(mask is not None for mask in flatten((call.masks, call.keyword_masks))):
        raise call.unsupported("it gets a mask: save the model after strip_pruning")
    shapes: list[tuple[int, ...]] = []

    def masked(spec: WeightSpec, weight: Tensor) -> Tensor:
        """A file from the middle of training may hold weights that the mask has yet to clear."""
        if spec.name not in _PRUNED_WEIGHTS:
            return weight
        shapes.append(spec.shape)
        mask = call.weight(f"mask_{len(shapes)}", spec.shape, trainable=False)
        call.weight(f"threshold_{len(shapes)}", (), trainable=False)
        return weight * mask

    call.walker.weight_filters |= dict.fromkeys(inner.walk(), masked)
    results = call.apply(inner, *args, **keywords)
    call.weight("pruning_step", (), trainable=False, dtype="int64")
    own = [spec.shape for spec in call.walker.needs[call.layer].weights]
    call.accept(OtherLayout(shapes + own, lambda arrays: arrays[len(shapes) :]))  # .keras repeats the kernels
    return map_structure(lambda y: Masked(y.value, None, y.half), results)  # the wrapper hands on no mask
