"""Weights come back just as real Keras's `get_weights()` lists them, from every way of saving them."""

import pickle
import zipfile

import numpy as np
import pytest
from handmade import assert_same_weights, needs_of, weights_of
from reference import assert_close, keras_result, normal

from fastinfer import from_keras
from fastinfer.errors import InputError, UnsupportedError
from fastinfer.formats import open_model
from fastinfer.formats.keras.live import saved_from_keras

pytestmark = pytest.mark.filterwarnings("ignore")


def chain(keras, *layers, shape=(3,), name=None):
    x = y = keras.Input(shape)
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y, name=name)


def many_of_one_class(keras):
    return keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3) for _ in range(12))])


def partly_frozen_block(keras):
    layers = keras.layers
    return chain(keras, layers.Dense(3, trainable=False), layers.BatchNormalization(), layers.Dense(3))


def nested_and_partly_frozen(keras):
    middle = keras.Sequential([keras.Input((3,)), partly_frozen_block(keras), keras.layers.Dense(3)])
    return chain(keras, keras.layers.Dense(3), middle, partly_frozen_block(keras))


def nested_and_wholly_frozen(keras):
    frozen, deeper = partly_frozen_block(keras), partly_frozen_block(keras)
    frozen.trainable = deeper.trainable = False
    frozen.layers[-1].trainable = True
    return chain(keras, frozen, chain(keras, deeper, keras.layers.Dense(3)))


def namesakes_that_are_not_shared(keras):
    def block(name):
        dense = keras.layers.Dense(3, name="same")
        return chain(keras, dense, keras.layers.BatchNormalization(name="norm"), name=name)

    return chain(keras, block("first"), block("second"))


def shared_within_a_model(keras):
    dense, block = keras.layers.Dense(3), partly_frozen_block(keras)
    return chain(keras, dense, block, keras.layers.Dense(3), dense, block)


def shared_between_models(keras):
    shared = keras.layers.Dense(3)
    first, second = (chain(keras, shared, keras.layers.Dense(3)) for _ in range(2))
    return chain(keras, first, second)


def shared_between_wrappers(keras):
    shared = keras.layers.Dense(3)
    return chain(keras, *(keras.layers.TimeDistributed(shared) for _ in range(2)), shape=(2, 3))


def recurrent(keras):
    layers = keras.layers
    backward = layers.LSTM(3, return_sequences=True, go_backwards=True)
    return chain(
        keras,
        layers.Bidirectional(layers.LSTM(3, return_sequences=True), merge_mode="sum"),
        layers.Bidirectional(layers.LSTM(3, return_sequences=True), "sum", backward_layer=backward),
        layers.TimeDistributed(partly_frozen_block(keras)),
        layers.RNN(layers.LSTMCell(3), return_sequences=True),
        layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)]),
        shape=(2, 3),
    )


def attention_and_operations(keras):
    x = keras.Input((2, 3))
    y = keras.layers.MultiHeadAttention(3, 3)(x, x) + x
    return keras.Model(x, keras.layers.Dense(3)(keras.layers.Add()([y, x])))


def compiled_with_dropout(keras):
    inner = chain(keras, keras.layers.Dropout(0.5, seed=1), keras.layers.Dense(3), keras.layers.PReLU())
    model = chain(keras, inner, keras.layers.Dense(3))
    for each in (inner, model):
        each.compile("adam", "mse", metrics=["mae"])
        each.optimizer.build(each.trainable_weights)
    return model


MODELS = [
    many_of_one_class,
    nested_and_partly_frozen,
    nested_and_wholly_frozen,
    namesakes_that_are_not_shared,
    shared_within_a_model,
    shared_between_models,
    shared_between_wrappers,
    recurrent,
    attention_and_operations,
    compiled_with_dropout,
]


def with_distinct_weights(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.normal(size=w.shape).astype(w.dtype) for w in model.get_weights()])
    return model


def distinct(weights):
    return list({weight.tobytes(): weight for weight in weights}.values())


@pytest.mark.parametrize("build", MODELS)
def test_every_container_gives_the_weights_in_order(keras, build, tmp_path):
    model = with_distinct_weights(build(keras))
    model.save(str(tmp_path / "model.keras"))
    model.save(str(tmp_path / "model.h5"))
    model.save_weights(str(tmp_path / "model.weights.h5"))

    assert_same_weights(weights_of(tmp_path / "model.keras"), model.get_weights())
    assert_same_weights(
        weights_of(model.to_json().encode(), tmp_path / "model.weights.h5"), model.get_weights()
    )
    # Legacy HDF5 stores a shared layer with each of its owners, and need not say that it is one layer.
    assert_same_weights(distinct(weights_of(tmp_path / "model.h5")), model.get_weights())


@pytest.mark.parametrize("build", [shared_between_models, shared_between_wrappers])
def test_a_pickle_knows_of_sharing_that_only_the_weights_told(keras, build):
    model = with_distinct_weights(build(keras))
    restored, x = pickle.loads(pickle.dumps(from_keras(model))), normal(2, *model.input_shape[1:])
    assert_same_weights(restored.get_weights(), model.get_weights())
    assert_close(restored.predict(x), keras_result(model, x))


@pytest.mark.parametrize("build", [nested_and_partly_frozen, nested_and_wholly_frozen, recurrent])
def test_the_order_alone_binds_nested_weights(keras, build, tmp_path, monkeypatch):
    monkeypatch.setattr("fastinfer.formats.keras.weights_by_position._by_name", lambda *arguments: None)
    model = with_distinct_weights(build(keras))
    model.save(str(tmp_path / "model.h5"))
    assert_same_weights(weights_of(tmp_path / "model.h5"), model.get_weights())


def test_weights_saved_while_other_layers_were_frozen(keras2, tmp_path):
    model = with_distinct_weights(chain(keras2, partly_frozen_block(keras2)))
    model.save_weights(str(tmp_path / "legacy.h5"))
    model.trainable = True
    assert_same_weights(weights_of(model.to_json().encode(), tmp_path / "legacy.h5"), model.get_weights())


def test_an_activation_with_weights(keras2, tmp_path):
    model = with_distinct_weights(chain(keras2, keras2.layers.Dense(3, activation=keras2.layers.PReLU())))
    for name in ("model.keras", "model.h5"):
        model.save(str(tmp_path / name))
        assert_same_weights(weights_of(tmp_path / name), model.get_weights())


@pytest.mark.parametrize("name", ["model.keras", "model.h5"])
def test_spectral_normalization_gives_its_kernel_once(keras3, name, tmp_path):
    model = with_distinct_weights(chain(keras3, keras3.layers.SpectralNormalization(keras3.layers.Dense(3))))
    model.save(tmp_path / name)
    kernel, vector, bias = model.get_weights()
    assert_same_weights(weights_of(tmp_path / name), [vector, kernel, bias])


def test_sharded_weights(keras3, tmp_path):
    model = with_distinct_weights(nested_and_partly_frozen(keras3))
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=100 / 2**30)
    assert len(list(tmp_path.glob("*.h5"))) > 2
    got = weights_of(model.to_json().encode(), tmp_path / "model.weights.json")
    assert_same_weights(got, model.get_weights())


def test_bfloat16_is_widened(keras, tmp_path):
    model = with_distinct_weights(chain(keras, keras.layers.Dense(3, dtype="bfloat16")))
    model.save(str(tmp_path / "model.keras"))
    widened = [weight.astype("float32") for weight in model.get_weights()]
    assert_same_weights(weights_of(tmp_path / "model.keras"), widened)


def test_an_adapted_vocabulary_belongs_to_its_layer(keras, tmp_path):
    adapted, given = keras.layers.IntegerLookup(), keras.layers.IntegerLookup(vocabulary=[1, 2])
    adapted.adapt(np.array([7, 7, 5]))
    keras.Sequential([keras.Input((1,), dtype="int64"), given, adapted]).save(str(tmp_path / "model.keras"))
    zipfile.ZipFile(tmp_path / "model.keras").extractall(tmp_path / "folder")
    for name in ("model.keras", "folder"):
        with open_model(tmp_path / name) as saved:
            assert [saved.read_vocabulary(layer) for layer in saved.network.layers[1:]] == [None, b"-1\n7\n5"]


def test_a_live_model_is_a_snapshot(keras):
    model = with_distinct_weights(nested_and_partly_frozen(keras))
    before = model.get_weights()
    with saved_from_keras(model) as saved:
        model.set_weights([weight * 0 for weight in before])
        assert_same_weights(saved.read_weights(needs_of(saved)).values(), before)
        assert saved.writer.generation == (3 if keras.__name__ == "keras" else 2)


def test_a_subclassed_model_has_no_graph(keras, tmp_path):
    class Doubler(keras.Model):
        def call(self, x):
            return 2 * x

    model = Doubler()
    model(np.ones((1, 3)))
    model.save(str(tmp_path / "model.keras"))
    with pytest.raises(UnsupportedError, match=r"Doubler.*holds no graph"):
        saved_from_keras(model)
    with pytest.raises(UnsupportedError, match=r"Doubler.*holds no graph"):
        open_model(tmp_path / "model.keras")


def test_only_a_model_can_be_live():
    with pytest.raises(InputError, match="not a str"):
        from_keras("model.keras")
