"""The models, as KerasHub has them."""

import importlib
from typing import Any

import keras
from huggingface_hub import hf_hub_download
from keras.src.backend.common import masking
from safetensors.numpy import load_file

# KerasHub 0.32 looks for these two where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
hub: Any = importlib.import_module("keras_hub").models

DISTILBERT, DISTILGPT2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilgpt2"


def distilbert_weights() -> dict[str, Any]:
    """Under Hugging Face's names, and with its matrices of [outputs, inputs]."""
    weights = load_file(hf_hub_download(DISTILBERT, "model.safetensors"))
    return {name.removeprefix("distilbert."): x for name, x in weights.items()}


def distilbert() -> Any:
    model = hub.DistilBertTextClassifier.from_preset(f"hf://{DISTILBERT}", num_classes=2, preprocessor=None)
    stored = distilbert_weights()  # KerasHub converts only the backbone
    for layer, name in ((model.pooled_dense, "pre_classifier"), (model.output_dense, "classifier")):
        layer.set_weights([stored[f"{name}.weight"].T, stored[f"{name}.bias"]])
    return model


def distilgpt2() -> Any:
    return hub.GPT2CausalLM(hub.GPT2Backbone.from_preset(f"hf://{DISTILGPT2}"))


def llama(layers: int, width: int, heads: int, vocabulary: int) -> Any:
    """With rotary positions, four queries to each key, and random weights."""
    keras.utils.set_random_seed(0)
    return hub.LlamaCausalLM(hub.LlamaBackbone(vocabulary, layers, heads, width, width * 8 // 3, heads // 4))
