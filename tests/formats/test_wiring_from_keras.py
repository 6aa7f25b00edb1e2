"""The calls of models that real Keras saved come out alike, whatever the generation and the container."""

import numpy as np
import pytest

from fastinfer.formats import FunctionName, Layer, Source, open_model
from fastinfer.formats.keras.live import saved_from_keras
from fastinfer.util.nest import map_structure

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(params=["model.keras", "model.h5"])
def reread(request, tmp_path):
    def save_and_open(model):
        model.save(str(tmp_path / request.param))
        with open_model(tmp_path / request.param) as saved:
            return saved.network

    return save_and_open


def formula(structure):
    """Spells each tensor as the nested calls that made it, such as "b(a(x))[1]"."""

    def spell(value):
        if not isinstance(value, Source):
            return value
        call = value.call
        arguments = ", ".join(str(formula(argument)).replace("'", "") for argument in call.args)
        return (
            call.layer.name
            + (f"({arguments})" if call.args else "")
            + (f"[{value.index}]" * bool(value.index))
        )

    return map_structure(spell, structure)


def test_shared_layers_and_nested_models(keras, reread):
    layers = keras.layers
    inner_input = keras.Input((3,))
    pair = keras.Model(inner_input, [layers.Dense(3)(inner_input), layers.ReLU()(inner_input)], name="pair")
    with_input = keras.Sequential([keras.Input((3,)), layers.Dense(3)], name="eager")
    without_input = keras.Sequential([layers.Dense(3)], name="lazy")
    x, dense = keras.Input((3,), name="x"), layers.Dense(3, name="dense")
    once = without_input(with_input(pair(dense(x))[1]))
    twice = pair(dense(once))[0]
    merged = layers.Add(name="add")([x, with_input(x)])

    network = reread(keras.Model(x, {"z": twice, "a": merged, "m": without_input(x)}))
    assert formula(network.outputs) == {
        "z": "pair(dense(lazy(eager(pair(dense(x))[1]))))",
        "a": "add([x, eager(x)])",
        "m": "lazy(x)",
    }
    assert len(network.layers) == 6
    assert len(network.calls) == 10


def test_inputs_keep_their_structure_shape_and_dtype(keras, reread):
    inputs = {"b": keras.Input((None, 2), name="b"), "a": keras.Input((), dtype="int32", name="a")}
    network = reread(keras.Model(inputs, [keras.layers.ReLU(name="relu")(inputs["b"])]))
    configs = map_structure(lambda source: source.call.layer.config, network.inputs)
    assert (configs["a"]["batch_shape"], configs["a"]["dtype"]) == ((None,), "int32")
    assert (configs["b"]["batch_shape"], configs["b"]["dtype"]) == ((None, None, 2), "float32")
    assert formula(network.outputs) == "relu(b)"


def test_tensors_passed_by_keyword(keras, reread):
    x, memory = keras.Input((2, 3), name="x"), keras.Input((4, 3), name="memory")
    y = keras.layers.MultiHeadAttention(1, 2)(query=x, value=memory, use_causal_mask=True)
    call = reread(keras.Model([x, memory], y)).outputs.call
    assert formula(call.args) == ("x",)
    assert formula(call.kwargs) == {"value": "memory", "use_causal_mask": True}


def test_keras_3_operations(keras3, reread):
    x = keras3.Input((4, 3), name="x")
    sliced = x[..., 1:3] + np.array([1, 2], "float32")
    layer_call = reread(keras3.Model(x, keras3.layers.Add()([sliced, sliced]))).outputs.call
    addition = layer_call.args[0][0].call
    indexing = addition.args[0].call

    assert (layer_call.layer.class_name, layer_call.layer.is_operation) == ("Add", False)
    assert (addition.layer.class_name, addition.layer.is_operation) == ("Add", True)
    assert not addition.layer.is_custom
    np.testing.assert_array_equal(addition.args[1], np.array([1, 2], "float32"), strict=True)
    assert tuple(indexing.args[1]) == (Ellipsis, slice(1, 3))


def test_layers_that_do_not_save_trainable_are_no_operations(keras3, reread):
    x = keras3.Input((4, 3), name="x")
    layers = [keras3.layers.SpatialDropout1D(0.5), keras3.layers.Discretization([0.0])]
    outputs = reread(keras3.Model(x, [layer(x) for layer in layers])).outputs
    assert [source.call.layer.is_operation for source in outputs] == [False, False]


def test_keras_2_operations(keras2, reread):
    import tensorflow as tf

    x = keras2.Input((4, 3), name="x")
    joined = reread(keras2.Model(x, tf.concat([1.5 - x[:, 1:], x], axis=1))).outputs.call
    difference = joined.args[0][0].call
    slicing = difference.kwargs["y"].call

    assert (joined.layer.class_name, joined.layer.is_custom) == ("TFOpLambda", False)
    assert (joined.layer.config["function"], joined.kwargs["axis"]) == ("concat", 1)
    assert difference.args == (1.5,)
    assert formula(slicing.args) == ("x",)
    assert slicing.kwargs["slice_spec"][1] == {"start": 1, "stop": None, "step": None}


def test_a_live_model_that_only_hdf5_can_hold(keras2):
    x = keras2.Input((4, 3))
    with saved_from_keras(keras2.Model(x, x[..., 0])) as saved:
        assert list(saved.network.outputs.call.kwargs["slice_spec"]) == [Ellipsis, 0]


def test_bidirectional_has_both_directions(keras, reread):
    model = keras.Sequential(
        [keras.Input((2, 3)), keras.layers.Bidirectional(keras.layers.GRU(2, name="gru"))]
    )
    layer = reread(model).layers[-1]
    [forward], [backward] = layer.inner["forward_layer"], layer.inner["backward_layer"]
    assert (forward.name, forward.config["go_backwards"]) == ("forward_gru", False)
    assert (backward.name, backward.config["go_backwards"]) == ("backward_gru", True)
    assert not {"layer", "backward_layer", "name", "trainable"} & set(layer.config)


def test_activations_and_policies(keras, reread):
    import tensorflow as tf

    dense = keras.layers.Dense
    layers = [
        dense(2, activation=tf.nn.softmax, dtype="mixed_float16"),
        dense(2, activation=keras.activations.tanh, dtype="float64"),
        dense(2, activation=keras.layers.ELU(0.5)),
    ]
    first, second, third = (
        x.config for x in reread(keras.Sequential([keras.Input((2,)), *layers])).layers[1:]
    )
    assert (first["activation"], first["dtype"]) == ("softmax", "mixed_float16")
    assert (second["activation"], second["dtype"]) == ("tanh", "float64")
    assert isinstance(third["activation"], Layer) and third["activation"].config["alpha"] == 0.5


def test_what_only_shares_a_built_in_name_is_custom(keras3, tmp_path):
    class Dense(keras3.layers.Dense):
        pass

    def relu(x):
        return -x

    layers = [keras3.Input((2,)), Dense(2), keras3.layers.Activation(relu), keras3.layers.Dense(2)]
    keras3.Sequential(layers).save(tmp_path / "model.keras")
    with open_model(tmp_path / "model.keras") as saved:
        _, impostor, activation, genuine = saved.network.layers
    assert impostor.is_custom and not genuine.is_custom
    assert activation.config["activation"] == FunctionName(None, "relu")


def test_a_quantized_policy_gives_its_mode(keras3, tmp_path):
    model = keras3.Sequential([keras3.Input((2,)), keras3.layers.Dense(2)])
    model.quantize("int8")
    model.save(tmp_path / "model.keras")
    with open_model(tmp_path / "model.keras") as saved:
        config = saved.network.layers[-1].config
    assert (config["dtype"], config["quantization_mode"]) == ("float32", "int8")
