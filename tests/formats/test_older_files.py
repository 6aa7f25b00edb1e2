"""What only releases that can no longer be installed beside the current ones would write."""

import json

import numpy as np
import pytest
from handmade import (
    BIAS,
    KERNEL,
    arrays,
    assert_same_weights,
    entry,
    functional,
    input_entry,
    legacy_h5,
    members,
    needs_of,
    network_of,
    sequential,
    weights_h5,
    weights_of,
    zipped,
)

from fastinfer.formats import OtherLayout, Writer, open_model
from fastinfer.util.nest import flatten


@pytest.mark.parametrize(
    ("recorded", "version", "standalone"),
    [
        ("1.2.1", (1, 2, 1), True),
        ("2.2.4", (2, 2, 4), True),
        ("2.2.4-tf", (2, 2, 4), False),
        ("2.4.0", (2, 4, 0), False),
        ("3.3.3.dev2024043003", (3, 3, 3), False),
    ],
)
def test_recorded_versions(recorded, version, standalone):
    with open_model(legacy_h5(version=recorded)) as saved:
        backend = "tensorflow" if version < (2,) else None  # Keras 1 shows it in the names of the weights
        assert saved.writer == Writer(version, backend, standalone)


@pytest.mark.parametrize(
    ("settings", "generation"),
    [({"input_dtype": "float32"}, 1), ({"dtype": "float32"}, 2), ({"batch_shape": [None, 3]}, 3)],
)
def test_a_missing_version_is_guessed_from_the_spelling(settings, generation):
    with open_model(legacy_h5(sequential(entry("Dense", "dense", **settings)), version=None)) as saved:
        assert saved.writer.generation == generation


def test_the_weights_tell_a_bare_config_its_version_and_backend():
    weights = legacy_h5(None, version="2.0.8", edit=lambda file: file.attrs.create("backend", b"theano"))
    with open_model(json.dumps([entry("Dense", "dense")]).encode(), weights) as saved:
        assert saved.writer == Writer((2, 0, 8), "theano", standalone=True)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            ("Convolution2D", {"nb_filter": 4, "nb_row": 3, "nb_col": 5, "dim_ordering": "th"}),
            ("Conv2D", {"filters": 4, "kernel_size": [3, 5], "data_format": "channels_first"}),
        ),
        (
            ("AtrousConvolution1D", {"filter_length": 3, "atrous_rate": 2, "border_mode": "same"}),
            ("Conv1D", {"kernel_size": [3], "dilation_rate": [2], "padding": "same"}),
        ),
        (
            ("Dense", {"output_dim": 2, "input_dim": 3, "bias": False}),
            ("Dense", {"units": 2, "use_bias": False}),
        ),
        (
            ("Embedding", {"output_dim": 2, "input_dim": 3, "dropout": 0.1}),
            ("Embedding", {"output_dim": 2, "input_dim": 3}),
        ),
        (
            ("LSTM", {"inner_activation": "hard_sigmoid", "consume_less": "cpu"}),
            ("LSTM", {"recurrent_activation": "hard_sigmoid", "consume_less": "cpu"}),
        ),
        (("ZeroPadding2D", {"padding": [1, 2, 3, 4]}), ("ZeroPadding2D", {"padding": [[1, 2], [3, 4]]})),
        (("ZeroPadding2D", {"padding": {"left_pad": 3}}), ("ZeroPadding2D", {"padding": [[0, 0], [3, 0]]})),
        (("Merge", {"mode": "concat", "concat_axis": 1, "dot_axes": -1}), ("Concatenate", {"axis": 1})),
        (("Merge", {"mode": "ave", "concat_axis": 1}), ("Average", {})),
        (("Merge", {"mode": "cos"}), ("Merge", {"mode": "cos"})),
    ],
)
def test_keras_1_is_translated(old, new):
    layer = network_of(sequential(entry(old[0], "layer", **old[1])), "1.2.2").layers[-1]
    assert (layer.class_name, layer.config) == (new[0], {**new[1], "dtype": None})


def test_a_keras_1_sequential_that_starts_by_merging_models():
    branches = [sequential(entry("Dense", name, batch_input_shape=[None, 3])) for name in ("left", "right")]
    config = {"class_name": "Sequential", "config": [entry("Merge", "sum", mode="sum", layers=branches)]}
    left, right = arrays((3, 3), (3,)), arrays((3, 3), (3,), start=2)
    groups = {"left": dict(zip("Wb", left, strict=True)), "right": dict(zip("Wb", right, strict=True))}
    with open_model(legacy_h5(config, groups, "1.2.2")) as saved:
        assert [source.call.layer.name for source in saved.network.inputs] == ["left_input", "right_input"]
        assert [source.call.layer.name for source in saved.network.outputs.call.args[0]] == ["left", "right"]
        assert_same_weights(saved.read_weights(needs_of(saved)).values(), left + right)


def test_another_layout_is_found_inside_a_wrapper_and_converted():
    config = sequential(entry("Bidirectional", "both", layer=entry("LSTM", "lstm")))
    shapes = [(3, 3), (3, 3), (3,)] * 4
    stored = arrays(*shapes * 2)
    per_gate = OtherLayout(shapes, lambda gates: [np.concatenate(gates[i::3], axis=-1) for i in range(3)])
    groups = {"both": {f"param_{i}": array for i, array in enumerate(stored)}}
    with open_model(legacy_h5(config, groups, "1.2.2")) as saved:
        needs = needs_of(saved)
        for need in needs.values():
            need.other_layouts.append(per_gate)
        got = saved.read_weights(needs).values()
    assert_same_weights(got, per_gate.convert(stored[:12]) + per_gate.convert(stored[12:]))


@pytest.mark.parametrize(
    ("version", "container", "numbers"),
    [
        ("2.13.1", "_layer_checkpoint_dependencies/", ["", "_2", "_4"]),
        ("2.13.1", "_layer_checkpoint_dependencies\\", ["", "_2", "_4"]),
        ("2.14.0", "_layer_checkpoint_dependencies/", ["", "_1", "_2"]),
        ("2.15.0", "layers\\", ["", "_1", "_2"]),
        ("3.0.0", "layers\\", ["", "_1", "_2"]),
    ],
)
def test_the_numbering_and_separators_of_each_release(version, container, numbers):
    config = sequential(input_entry(), *(entry("Dense", name) for name in "cab"))
    stored = arrays(*[(3, 3), (3,)] * 3)
    paths = [f"{container}dense{number}/vars/{i}" for number in numbers for i in range(2)]
    weights = weights_h5(dict(zip(paths, stored, strict=True)))
    assert_same_weights(weights_of(zipped(members(config, weights, version))), stored)


def test_lists_of_names_split_over_several_attributes():
    def split(file):
        attributes = file["model_weights/dense"].attrs
        attributes["weight_names0"], attributes["weight_names1"] = np.split(attributes.pop("weight_names"), 2)

    assert_same_weights(weights_of(legacy_h5(edit=split)), [KERNEL, BIAS])


@pytest.mark.parametrize("first_node", [0, 1])
def test_a_nested_sequential_may_count_its_calls_from_either_number(first_node):
    nested = sequential(entry("Dense", "dense"), name="nested")
    nested |= {"name": "nested", "inbound_nodes": [[["x", 0, 0, {}]], [["nested", first_node, 0, {}]]]}
    network = network_of(functional(input_entry(), nested, outputs=[["nested", first_node + 1, 0]]))
    assert network.outputs.call is network.calls[2]
    assert network.calls[2].args[0].call is network.calls[1]


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        (sequential(entry("Dense", "d", batch_input_shape=[None, 5.0])), (None, 5)),
        (sequential(sequential(entry("Dense", "d", batch_input_shape=[None, 5]))), (None, 5)),
        ({"layers": [entry("Dense", "d")], "build_input_shape": [7, 5]}, (7, 5)),
        (sequential(entry("Dense", "d")) | {"build_config": {"input_shape": [None, 5]}}, (None, 5)),
        (sequential(entry("Dense", "d")), None),
    ],
)
def test_the_places_where_a_sequential_keeps_its_input_shape(config, shape):
    [source] = flatten(network_of(config).inputs)
    assert source.call.layer.config["batch_shape"] == shape


def test_the_tallies_of_add_metric_are_not_left_over():
    config = functional(input_entry(), entry("AddMetric", "metric", "x"), entry("Dense", "dense", "x"))
    groups = {"metric": {"total:0": 1.0, "count:0": 2.0}, "dense": {"kernel:0": KERNEL, "bias:0": BIAS}}
    assert_same_weights(weights_of(legacy_h5(config, groups)), [KERNEL, BIAS])
