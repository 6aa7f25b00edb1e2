"""KerasHub's models, tiny and with random weights. They need the `hub` extra."""

import importlib.util

import numpy as np
import pytest
from reference import assert_close

import fastinfer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("keras_hub"), reason="needs keras-hub"),
]
SIZES = {"vocabulary_size": 40, "num_layers": 2, "hidden_dim": 16, "intermediate_dim": 24}
IDS = np.random.default_rng(0).integers(1, 40, (2, 9), dtype="int32")
PADDED = {"token_ids": IDS, "padding_mask": (np.arange(9) < [[9], [5]]).astype("int32")}


@pytest.fixture
def hub():
    return importlib.import_module("bench.transformers.models").hub  # which mends its import


def test_a_classifier_loads_with_no_custom_objects(hub, tmp_path):
    model = hub.DistilBertTextClassifier(hub.DistilBertBackbone(**SIZES, num_heads=2), 3)
    model.save(tmp_path / "model.keras")
    assert_close(fastinfer.load(tmp_path / "model.keras").predict(PADDED), np.asarray(model(PADDED)))


@pytest.mark.parametrize(
    ("family", "heads"),
    [("GPT2", {"num_heads": 2}), ("Llama", {"num_query_heads": 4, "num_key_value_heads": 2})],
)
def test_a_decoder_streams_before_any_other_call(hub, family, heads):
    model = getattr(hub, f"{family}CausalLM")(getattr(hub, f"{family}Backbone")(**SIZES, **heads))
    stream = fastinfer.from_keras(model).stream()
    pieces = [slice(0, 4), *(slice(i, i + 1) for i in range(4, 9))]
    logits = [stream.step({key: x[:, piece] for key, x in PADDED.items()}) for piece in pieces]
    assert_close(np.concatenate(logits, 1), np.asarray(model(PADDED)))
