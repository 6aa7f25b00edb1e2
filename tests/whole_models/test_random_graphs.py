"""Random models: fastinfer against Keras, its two back ends against each other, and fused against unfused.

FASTINFER_TEST_GRAPHS sets how many are drawn, half with each generation of Keras, and FASTINFER_TEST_SEED
which ones. A failure prints the steps that built its model, and the call that builds it again.
"""

import os
import tempfile
from unittest import mock

from hypothesis import HealthCheck, Phase, given, note, seed, settings
from hypothesis import strategies as st
from random_graphs import random_graph
from random_layers import RECIPES
from reference import FORMATS, assert_close, keras_result, save

import fastinfer
from fastinfer.lowering.registry import LAYERS, load_all

GRAPHS = int(os.environ.get("FASTINFER_TEST_GRAPHS", "24"))
SEED = int(os.environ.get("FASTINFER_TEST_SEED", "0"))
TOLERANCE = 1e-4


def check(model, inputs):
    def assert_gives(expected, description, loaded):
        note(description)
        results = [loaded.predict(x) for x in inputs]
        assert_close(results, expected, TOLERANCE)
        return results

    from_keras = [keras_result(model, x) for x in inputs]
    assert_gives(from_keras, "against Keras, live", fastinfer.from_keras(model))
    with tempfile.TemporaryDirectory() as folder:
        for file_format in FORMATS:
            path = save(model, folder, file_format)
            tuned = assert_gives(from_keras, f"against Keras, from {path.name}", fastinfer.load(path))
        assert_gives(tuned, "the plain kernels against the tuned ones", fastinfer.load(path, backend="numba"))
        with mock.patch.dict(os.environ, FASTINFER_SKIP_REWRITES="all"):
            unfused = fastinfer.load(path)
        assert_gives(tuned, "unfused against fused", unfused)


def test_random_graphs(keras):
    @seed(SEED)
    @settings(
        max_examples=-(-GRAPHS // 2),
        phases=[Phase.generate],  # a smaller seed is no smaller graph, so there is nothing to shrink
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        st.integers(0, 2**32 - 1)
    )  # given each choice, Hypothesis would spend most examples on near copies
    def run(graph_seed):
        with random_graph(keras, graph_seed) as (model, inputs):
            check(model, inputs)

    run()


def test_every_family_of_layers_is_drawn():
    load_all()

    def families(class_names):
        return {LAYERS[name].lowering.__module__.rpartition(".")[2] for name in class_names if name in LAYERS}

    drawn = [name.format("1D") for recipe in RECIPES for name in recipe.class_names]
    as_parts = ["Embedding", "LSTMCell"]  # of inputs, and of RNN
    left_to_their_own_tests = {
        "applications",
        "custom",
        "dense_features",
        "lambda_layer",
        "pruning",
        "text_vectorization",
        "traces",
    }
    assert families(LAYERS) - families(drawn + as_parts) == left_to_their_own_tests
