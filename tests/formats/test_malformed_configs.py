"""However a config is damaged, the outcome is a model or one of fastinfer's own errors."""

import copy
import random

import pytest
from handmade import (
    DENSE_GROUPS,
    entry,
    functional,
    input_entry,
    legacy_h5,
    members,
    network_of,
    sequential,
    weights_of,
    zipped,
)

from fastinfer.errors import FastInferError, ModelFileError


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (functional(input_entry(), entry("ReLU", "a", "nowhere")), "'nowhere' that is not there"),
        (functional(input_entry(), entry("ReLU", "a", "b"), entry("ReLU", "b", "a")), "its own result"),
        (functional(input_entry(), entry("ReLU", "a", "x"), entry("ELU", "a", "x")), "two layers"),
        (functional(input_entry(), entry("ReLU", "a", "x"), outputs=[["a", 1, 0]]), "call 1 of 'a'"),
        (functional(input_entry(), entry("ReLU", "a", "x"), outputs=[["a", 0, -1]]), "result -1"),
        (sequential(entry("InputLayer", "x", batch_shape=[None, -3])), "other than sizes"),
        (sequential(entry("TimeDistributed", "t")), "a layer should be an object, not None"),
        (sequential(), "no layers"),
    ],
)
def test_the_fault_is_named(config, message):
    with pytest.raises(ModelFileError, match=message):
        network_of(config)


def tagged(class_name, config):
    return {"class_name": class_name, "config": config}


def test_an_array_in_the_place_of_a_merge_mode_is_passed_on():
    mode = tagged("__numpy__", {"value": [1, 2], "dtype": "int8"})
    assert (
        network_of(sequential(entry("Merge", "merge", mode=mode)), "1.2.2").layers[-1].class_name == "Merge"
    )


def sample_config():
    """A model that takes most paths through the readers."""
    tensor = tagged("__keras_tensor__", {"keras_history": ["nested", 0, 0]})
    constants = [tagged("__numpy__", {"value": [1, 2], "dtype": "int8"}), tagged("__slice__", {"stop": 1})]
    policy = tagged("DTypePolicy", {"name": "float32"})
    merge = entry("Merge", "merge", mode="concat", layers=[sequential(input_entry())])
    nested = sequential(
        entry("Dense", "dense", batch_input_shape=[None, 3], dtype=policy, activation=entry("ELU", "elu")),
        entry(
            "Bidirectional", "both", layer=entry("RNN", "rnn", cell=entry("StackedRNNCells", "s", cells=[]))
        ),
        entry("ZeroPadding2D", "pad", padding=[1, 2], dim_ordering="th") | {"shared_object_id": 1},
        sequential(merge, name="branches"),
    )
    return functional(
        input_entry(),
        nested | {"name": "nested", "inbound_nodes": [[["x", 0, 0, {"mask": ["x", 0, 0]}]]]},
        entry("Add", "op") | {"inbound_nodes": [{"args": [tensor, *constants], "kwargs": {}}]},
        entry("TFOpLambda", "tf") | {"inbound_nodes": [["_CONSTANT_VALUE", -1, 2, {"y": ["op", 0, 0]}]]},
    )


def places(value):
    """Every container in `value`, with each of its keys or indices."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def damage(config, rng):
    oddities = [
        None,
        True,
        -1,
        1 << 70,
        0.5,
        float("nan"),
        "",
        "\ud800",
        "InputLayer",
        "Sequential",
        [],
        {},
        [[]],
    ]
    for _ in range(rng.randint(1, 3)):
        (holder, key), (donor, donor_key) = rng.choices(list(places(config)), k=2)
        if rng.random() < 0.2 and holder is not config:
            del holder[key]
        else:
            holder[key] = copy.deepcopy(rng.choice([rng.choice(oddities), donor[donor_key]]))
    return config


@pytest.mark.parametrize("seeds", [300, pytest.param(30_000, marks=pytest.mark.slow)])
def test_random_damage(seeds):
    loaded = 0
    for seed in range(seeds):
        rng = random.Random(seed)
        config, version = (
            damage(sample_config(), rng),
            rng.choice(["1.2.2", "2.2.4", "2.15.0", "3.16.0", None]),
        )
        data = (
            legacy_h5(config, DENSE_GROUPS, version) if seed % 2 else zipped(members(config, None, version))
        )
        try:
            weights_of(data)
            loaded += 1
        except FastInferError:
            pass
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert 0 < loaded < seeds
