"""Tell praise from blame with DistilBERT. Needs the `hub` extra, and downloads 270 MB.

python examples/sentiment.py "A joy from start to finish." "It never finds its feet."
"""

import sys

import keras
import numpy as np
from huggingface_hub import hf_hub_download
from keras.src.backend.common import masking
from safetensors.numpy import load_file

import fastinfer

# KerasHub 0.32 looks for these two where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
import keras_hub  # noqa: E402

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

tokenizer = keras_hub.models.DistilBertTokenizer.from_preset(f"hf://{NAME}")
classifier = keras_hub.models.DistilBertTextClassifier.from_preset(
    f"hf://{NAME}", num_classes=2, activation="softmax", preprocessor=None
)
# KerasHub converts only the backbone, and leaves the last two layers untrained.
stored = load_file(hf_hub_download(NAME, "model.safetensors"))
for layer, name in ((classifier.pooled_dense, "pre_classifier"), (classifier.output_dense, "classifier")):
    layer.set_weights([stored[f"{name}.weight"].T, stored[f"{name}.bias"]])

model = fastinfer.from_keras(classifier, precision="int8")

for text in sys.argv[1:] or ["A joy from start to finish.", "It never finds its feet."]:
    # Any length runs without compiling again, so there is no need to pad.
    ids = np.array([[tokenizer.cls_token_id, *tokenizer(text), tokenizer.sep_token_id]], "int32")
    negative, positive = model.predict({"token_ids": ids, "padding_mask": np.ones_like(ids)})[0]
    print(f"{'positive' if positive > negative else 'negative'} ({max(positive, negative):.0%}): {text}")
