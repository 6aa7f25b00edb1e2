"""Keras 2's SavedModels, against the models that were saved."""

import shutil

import numpy as np
import pytest
from formats.saved_models.support import assert_same_arrays, edit, randomize, unpickled, varied_model
from reference import assert_close, keras_result, normal

import fastinfer
from fastinfer import ModelFileError, UnsupportedError

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("tf_keras")
layers = keras.layers
X = normal(2, 3, 4)
CONFIG_ALONE = {"save_traces": False, "signatures": {}}  # which is much quicker to save


class Shift(layers.Layer):
    def build(self, shape):
        self.fixed = self.add_weight("fixed", shape[-1:], trainable=False)
        self.dense = layers.Dense(shape[-1])

    def call(self, x, training=False):
        return self.dense(x + self.fixed) + float(bool(training))


def assert_agrees(folder, model, *inputs):
    fast = fastinfer.load(folder)
    twin = unpickled(fast)
    for x in inputs:
        want = keras_result(model, x)
        for each in (fast, twin):
            assert_close(got := each.predict(x), want)
            tf.nest.assert_same_structure(got, want)
    assert [layer.name for layer in twin.layers] == [layer.name for layer in model.layers]
    return fast


@pytest.fixture(scope="module")
def custom(tmp_path_factory):
    inputs, shift = [keras.Input((3, 4), name="z"), keras.Input((3, 4), name="a")], Shift(name="shift")
    hidden = layers.Lambda(lambda x: tf.sin(x) * np.pi, name="wave")(shift(inputs[0]) + shift(inputs[1]))
    outputs = {
        "b": layers.Dense(2, lambda x: x * tf.tanh(x))(hidden),
        "a": layers.BatchNormalization()(hidden),
    }
    (model := randomize(keras.Model(inputs, outputs))).save(folder := tmp_path_factory.mktemp("custom"))
    return folder, model


def test_custom_code_runs_by_its_saved_functions(custom, tmp_path):
    (folder, model), x = custom, [X, -2 * X]
    fast = assert_agrees(folder / "saved_model.pb", model, x)
    assert fast.input_names == ["z", "a"]
    assert_same_arrays(fast.get_weights(), model.get_weights())
    assert_same_arrays(fast.get_layer("shift").get_weights(), model.get_layer("shift").get_weights())
    inner = keras.Model(model.inputs, model.get_layer("wave").output)
    assert_close(fastinfer.load(folder, outputs=["wave"]).predict(x), keras_result(inner, x))
    assert "model.o" in [path.name for path in fast.export(tmp_path)]


def test_a_function_in_custom_objects_is_never_passed_over(custom):
    folder, model = custom
    silenced = fastinfer.load(folder, custom_objects={"wave": lambda x: x * 0}).predict([X, X])
    assert_close(silenced["a"], model.layers[-2](0 * X).numpy())
    with pytest.raises(UnsupportedError, match="wave"):
        fastinfer.load(folder, custom_objects={"wave": lambda x: x.no_such_method()})


def test_metadata_that_is_missing_cut_off_or_inside_the_graph(custom, tmp_path):
    from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

    (folder, model), x = custom, [X, X]
    path = shutil.copytree(folder, tmp_path / "copy") / "keras_metadata.pb"
    metadata = SavedMetadata.FromString(whole := path.read_bytes())
    for part in (whole[:100], SavedMetadata(nodes=metadata.nodes[:1]).SerializeToString()):
        path.write_bytes(part)
        with pytest.raises(ModelFileError, match=r"keras_metadata\.pb"):
            fastinfer.load(path.parent)

    path.unlink()
    bare = fastinfer.load(path.parent)
    assert_close(bare.predict(x), keras_result(model, x))
    assert_same_arrays(bare.get_weights(), model.get_weights())

    def as_up_to_2_5(meta):
        for node in metadata.nodes:
            meta.object_graph_def.nodes[node.node_id].user_object.metadata = node.metadata

    edit(path.parent, as_up_to_2_5)
    assert_agrees(path.parent, model, x)


def test_metadata_of_another_model(tmp_path):
    for units in (2, 3):
        keras.Sequential([keras.Input((4,)), layers.Dense(units)]).save(tmp_path / str(units))
    shutil.copy(tmp_path / "3/keras_metadata.pb", tmp_path / "2")
    with pytest.raises(ModelFileError, match=r"keras_metadata\.pb was not saved together"):
        fastinfer.load(tmp_path / "2")


def test_a_subclassed_model_runs_in_the_batches_of_predict(tmp_path):
    class Centre(keras.Model):
        def __init__(self):
            super().__init__()
            self.steps = [Shift(), layers.Dropout(0.5)]

        def call(self, x, training=False):
            y = self.steps[1](self.steps[0](x["b"] - 2 * x["a"]), training)
            return y, {"centred": y - tf.reduce_mean(y, 0)}

    model, x = Centre(), {"a": normal(40, 3), "b": normal(40, 3, seed=1)}
    model(x)
    randomize(model).save(tmp_path)
    fast = assert_agrees(tmp_path, model, {key: each[:5] for key, each in x.items()})
    assert_close(fast.predict(x), model.predict(x, verbose=0))
    assert_same_arrays(fast.get_weights(), model.get_weights())
    with pytest.raises(UnsupportedError, match="one function"):
        fastinfer.load(tmp_path, outputs=[model.layers[0].name])


def test_the_mask_of_a_custom_layer_is_kept(tmp_path):
    class Words(layers.Layer):
        def call(self, ids):
            return tf.one_hot(ids, 4)

        def compute_mask(self, ids, mask=None):
            return ids != 0

    model = keras.Sequential([keras.Input((None,), dtype="int32"), Words(), layers.GlobalAveragePooling1D()])
    model.save(tmp_path)
    assert_agrees(tmp_path, model, np.int32([[1, 2, 0], [3, 0, 0]]))
    with pytest.raises(UnsupportedError, match="masks"):
        fastinfer.load(tmp_path, outputs=[model.layers[-1].name])


def test_masks_are_not_lost_with_the_metadata(tmp_path):
    masked = layers.Masking()(x := keras.Input((3, 4)))
    keras.Model(x, [layers.GlobalAveragePooling1D()(masked), masked]).save(tmp_path)
    (tmp_path / "keras_metadata.pb").unlink()
    with pytest.raises(UnsupportedError, match=r"keras_metadata\.pb.*signature="):
        fastinfer.load(tmp_path)


def test_masked_steps_that_tensorflow_2_1_did_not_zero(tmp_path):
    both = layers.Bidirectional(layers.SimpleRNN(2, return_sequences=True, unroll=True))
    both.forward_layer.zero_output_for_mask = both.backward_layer.zero_output_for_mask = False
    (model := keras.Sequential([keras.Input((3, 4)), layers.Masking(), both])).save(tmp_path)
    path, version = tmp_path / "keras_metadata.pb", f'"{keras.__version__}"'.encode()
    path.write_bytes(path.read_bytes().replace(version, b'"2.2.4"'.ljust(len(version))))
    assert_agrees(tmp_path, model, X * np.float32([[1], [0], [1]]))


def test_a_stateful_layer_goes_on_from_its_saved_state(tmp_path):
    model = keras.Sequential([layers.SimpleRNN(2, stateful=True, batch_input_shape=X.shape, unroll=True)])
    model(X)
    model.save(tmp_path)
    fast = assert_agrees(tmp_path, model, X, X)
    fast.reset_states(), model.reset_states()
    assert_close(fast.predict(X), keras_result(model, X))


def test_dropout_that_was_saved_switched_on_stays_random(tmp_path):
    x = keras.Input((500,))
    keras.Model(x, keras.Sequential([Shift(), layers.Dropout(0.5)])(x, training=True)).save(tmp_path)
    for signature in (None, "serving_default"):
        model = fastinfer.load(tmp_path, signature=signature)
        first, second = (tf.nest.flatten(model.predict(np.zeros((1, 500))))[0] for _ in range(2))
        assert 0.4 < np.mean(first == 0) < 0.6 and not np.array_equal(first, second)


def test_weights_of_every_kind_of_layer(tmp_path):
    (model := varied_model(keras, shares=False)).save(tmp_path, **CONFIG_ALONE)
    assert_same_arrays(fastinfer.load(tmp_path).get_weights(), model.get_weights())


def test_a_layer_that_two_models_share(tmp_path):
    """Its config has the wiring of only one of them."""
    shared, outer, inner = layers.Dense(4), keras.Input((3, 4)), keras.Input((3, 4))
    (model := keras.Model(outer, keras.Model(inner, shared(inner))(shared(outer)))).save(tmp_path)
    assert_agrees(tmp_path, model, X)


def test_an_input_that_only_a_normalization_gives_a_size(tmp_path):
    (normalization := layers.Normalization()).adapt(X[0])
    (model := keras.Sequential([keras.Input((None,)), normalization])).save(tmp_path, **CONFIG_ALONE)
    assert_agrees(tmp_path, model, X[1])


def test_vocabularies(tmp_path):
    lookups = [
        layers.TextVectorization(),
        layers.StringLookup(num_oov_indices=2, mask_token="m"),
        layers.StringLookup(output_mode="multi_hot", mask_token="m"),
        layers.StringLookup(),
        layers.IntegerLookup(),
    ]
    for lookup, tokens in zip(lookups, [["b", "é"]] * 3 + [["two\nlines", "b"], [7, -3]], strict=True):
        lookup.set_vocabulary(tokens)
    text, ids = keras.Input((1,), dtype="string"), keras.Input((1,), dtype="int64")
    model = keras.Model([text, ids], [*(lookup(text) for lookup in lookups[:-1]), lookups[-1](ids)])
    model.save(tmp_path)
    words = np.array([["é"], ["m"], ["two\nlines"], ["b"]], object)
    assert_agrees(tmp_path, model, [words, np.array([[7], [0], [-3], [1]])])


def test_feature_columns(tmp_path):
    columns = tf.feature_column
    inputs = {name: keras.Input((1,), dtype="int64", name=name) for name in ("b", "a_z", "a")}
    tables = [columns.embedding_column(columns.categorical_column_with_identity(x, 3), 2) for x in inputs]
    (model := keras.Model(inputs, layers.DenseFeatures(tables)(inputs))).save(tmp_path, **CONFIG_ALONE)
    assert_agrees(tmp_path, model, {name: np.array([[i], [2]]) for i, name in enumerate(inputs)})
