"""Continue a text with GPT-2, a token at a time. Needs the `hub` extra, and downloads 350 MB.

python examples/generate.py "The train to the sea"
"""

import sys

import keras
import numpy as np
from keras.src.backend.common import masking

import fastinfer

# KerasHub 0.32 looks for these two where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
import keras_hub  # noqa: E402

PRESET = "hf://distilbert/distilgpt2"

tokenizer = keras_hub.models.GPT2Tokenizer.from_preset(PRESET)
model = fastinfer.from_keras(keras_hub.models.GPT2CausalLM(keras_hub.models.GPT2Backbone.from_preset(PRESET)))

tokens = [int(x) for x in tokenizer(" ".join(sys.argv[1:]) or "The train to the sea")]
stream, new = model.stream(), tokens
for _ in range(50):
    # The first step takes the whole prompt. The stream remembers it, so later ones take only the new token.
    ids = np.array([new], "int32")
    logits = stream.step({"token_ids": ids, "padding_mask": np.ones_like(ids)})
    new = [int(logits[0, -1].argmax())]
    tokens = tokens + new
print(tokenizer.detokenize(tokens))
