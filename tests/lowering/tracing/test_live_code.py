"""`from_keras` on models with their own layers, and on subclassed ones."""

import io
import os
import pickle
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import tensorflow as tf
from own_layers import chain, classes, layer_calling, model_calling
from reference import assert_close, keras_result, normal, randomize

import fastinfer
from fastinfer import ops

IDS = np.array([[3, 1, 4, 0, 0], [2, 7, 1, 8, 2]], "int32")


def agreeing(model, *inputs, **options):
    fast = fastinfer.from_keras(randomize(model), **options)
    for x in inputs:
        assert_close(fast.predict(x), keras_result(model, x))
    return fast


def text_model(keras):
    own, layers = classes(keras), keras.layers
    steps = layers.Embedding(9, 4, mask_zero=True), own.Scale(2.0), own.Block(), layers.RNN(own.Cell())
    return chain(keras, (None,), *steps, layers.Dense(2, lambda x: x * tf.cos(x)), dtype="int32")


def test_layers_cells_and_activations_with_masks_and_weights(keras):
    model = text_model(keras)
    fast = agreeing(model, IDS, IDS[:1, :4])
    assert_close(fast.get_weights(), model.get_weights(), 0)
    assert_close(fast.layers[3].get_weights(), model.layers[3].get_weights(), 0)
    assert fast.count_params() == model.count_params() and fast._built.rows_are_independent
    fast.set_weights(randomize(model, seed=1).get_weights())
    assert_close(fast.predict(IDS), keras_result(model, IDS))


def test_a_pickle_is_data_and_opens_without_tensorflow(keras3, tmp_path):
    model, named = text_model(keras3), set()
    pickled = pickle.dumps(agreeing(model))

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(module.partition(".")[0] if "numpy" in module else f"{module}.{name}")
            return super().find_class(module, name)

    Watching(io.BytesIO(pickled)).load()
    assert named == {"numpy", "fastinfer.pickling.restore"}
    script = (
        "import pickle, sys; sys.modules.update(tensorflow=None, keras=None); "
        "model, x = pickle.load(sys.stdin.buffer); "
        "pickle.dump(pickle.loads(model).predict(x), sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((pickled, IDS)))
    assert_close(pickle.loads(output), keras_result(model, IDS))


def test_nested_and_keyword_arguments_and_a_mask_that_a_layer_makes(keras):
    def mix(self, parts, other=None, gain=1.0, mode="sum"):
        y = (parts["a"] + parts["b"][0] if mode == "sum" else parts["a"] * parts["b"][0]) * gain - other
        return {"y": y, "sign": tf.cast(y > 0, "int32")}

    marks = layer_calling(keras, lambda self, x: x * 2, compute_mask=lambda x, mask=None: x[..., 0] > 0)
    a, b = keras.Input((4, 3), name="a"), keras.Input((4, 3), name="b")
    mixer = type("Mix", (keras.layers.Layer,), {"call": mix})()
    first = mixer({"a": a, "b": [b]}, other=b, gain=0.5, mode="product")
    second = mixer({"a": first["y"], "b": [a]}, other=a)
    pooled = keras.layers.LSTM(2)(marks(second["y"]))
    agreeing(keras.Model([a, b], [pooled, second["sign"]]), [normal(3, 4, 3), normal(3, 4, 3, seed=1)])


def test_wrappers_nested_models_lambdas_and_tied_weights(keras):
    own, layers, offset = classes(keras), keras.layers, normal(4)
    dense = layers.Dense(4)
    tied = layer_calling(keras, lambda self, x: x @ tf.transpose(dense.kernel))
    inner = keras.Sequential([own.Scale(), layers.BatchNormalization()])
    shifted = layers.Lambda(lambda x: tf.stack([row + offset for row in tf.unstack(x, axis=1)], 1))
    steps = dense, inner, shifted, layers.TimeDistributed(own.Scale()), inner, tied
    with keras.utils.custom_object_scope(vars(own)):
        model = chain(keras, (5, 3), *steps, layers.Bidirectional(layers.RNN(own.Cell())))
    fast, x = agreeing(model, normal(2, 5, 3)), normal(2, 5, 3, seed=1)
    fast.set_weights(randomize(model, seed=1).get_weights())
    assert_close(fast.predict(x), keras_result(model, x))


def test_a_functional_model_under_a_class_of_its_own_keeps_its_layers(keras):
    class Trained(keras.Model):
        def __init__(self, units):
            x = keras.Input((3,))
            super().__init__(x, keras.layers.Dense(units, name="inner")(x))

        def train_step(self, data):
            raise AssertionError

    fast = agreeing(Trained(2), normal(2, 3))
    assert fast.layers[1].name == "inner" and not fast._built.saved.code.traces
    agreeing(chain(keras, (3,), Trained(4), keras.layers.Dense(2)), normal(2, 3))


def test_a_subclassed_model_takes_its_inputs_from_its_first_call(keras):
    model = classes(keras).Tagger()
    model(IDS)
    fast = fastinfer.from_keras(model)
    fast.set_weights(randomize(model).get_weights())
    for x in (IDS, IDS[:1, :2], np.tile(IDS, 3)):
        assert_close(fast.predict(x), keras_result(model, x))
    assert fast.input_shape == (None, None) and not fast._built.variants
    restored = pickle.loads(pickle.dumps(fast))
    assert_close(fast.predict(IDS.astype("int64")), keras_result(model, IDS.astype("int64")))
    assert_close(restored.predict(IDS.astype("int64")), keras_result(model, IDS))
    with pytest.raises(fastinfer.InputError, match="traced for int32"):
        restored.predict(IDS + 0.5)


def test_floats_are_not_cut_because_the_first_call_had_integers(keras3):
    model = model_calling(keras3, lambda self, x: tf.cast(x, "float32") / 4, normal(2, 3))
    agreeing(model, IDS, normal(2, 5), IDS)


def test_a_subclassed_model_sees_the_dtype_and_the_rank_of_each_call(keras3):
    model = model_calling(keras3, lambda self, x: tf.image.convert_image_dtype(x, "float32"), normal(2, 3))
    fast = agreeing(model, normal(2, 3), IDS.astype("uint8"), normal(2, 3, 1), normal(2, 4, 3), normal(2, 3))
    with pytest.raises(fastinfer.InputError, match="traced for the shapes"):
        pickle.loads(pickle.dumps(fastinfer.from_keras(model))).predict(normal(2, 3, 1))
    assert fast.input_shape == (None, None)


def test_a_subclassed_model_sees_the_keys_of_each_call(keras3):
    def call(self, x):
        return x["a"] * x["weight"] if "weight" in x else x["a"] + 1

    few, many = {"a": normal(2, 3)}, {"a": normal(2, 3), "weight": normal(2, 1)}
    agreeing(model_calling(keras3, call, few), many, few, many)
    fast = agreeing(model_calling(keras3, call, few), few, many, few)
    with pytest.raises(fastinfer.InputError, match="traced for the keys"):
        pickle.loads(pickle.dumps(fast)).predict(many)


def test_a_layer_that_returns_its_input_masks_it_for_other_layers_too(keras):
    marker = layer_calling(keras, lambda self, x: x)
    type(marker).compute_mask = lambda self, x, mask=None: x[..., 0] > 0
    h = keras.layers.Dense(2)(x := keras.Input((4, 2)))
    pooled = [keras.layers.GlobalAveragePooling1D()(each) for each in (marker(h), h)]
    agreeing(keras.Model(x, pooled), normal(3, 4, 2))


def test_arguments_reach_the_code_as_they_were_given(keras):
    def call(self, parts, alone, pair, scale):
        joined = tf.concat(pair + tuple(alone), -1)
        return joined * (scale * 2)[0], parts[1] - parts[10] * parts[2]

    shared, x = keras.layers.Dense(2), keras.Input((2,))
    shared(keras.Input((2,)))  # a call that the model does not have
    once, layer = shared(x), layer_calling(keras, call)
    parts = {10: shared(once), 2: once, 1: x}
    results = layer(parts, alone=[x], pair=(once, x), scale=np.float32([3, 4]))
    first = layer_calling(keras, lambda self, x: x[0] * 2)
    model = keras.Model(x, list(results))
    fast = agreeing(model, normal(3, 2))
    assert_close(pickle.loads(pickle.dumps(fast)).predict(normal(3, 2)), fast.predict(normal(3, 2)))
    agreeing(keras.Model(x, first([x])), normal(3, 2))


def test_operands_that_keras_2_leaves_out_of_its_config(keras2):
    inner, x = chain(keras2, (2,), keras2.layers.Dense(2)), keras2.Input((2,))
    agreeing(keras2.Model(x, tf.einsum("bi,bj->bij", inner(x), inner(inner(x + 1)))), normal(3, 2))


def test_a_constant_of_float64_in_an_operation_of_keras_2(keras2):
    x = keras2.Input((2,), dtype="float64")
    model = keras2.Model(x, x - tf.constant([1.7e9 + 0.1, 1.7e9 + 0.2], "float64"))
    fast = pickle.loads(pickle.dumps(fastinfer.from_keras(model)))
    assert_close(fast.predict([[1.7e9, 1.7e9]]), np.array([[-0.1, -0.2]]))


@pytest.mark.parametrize("has_own_layer", [False, True])
def test_what_only_training_uses_needs_no_config(keras, has_own_layer):
    schedule = type("Warm", (keras.optimizers.schedules.LearningRateSchedule,), {"__call__": lambda *_: 0.1})
    penalty = type("Small", (keras.regularizers.Regularizer,), {"__call__": lambda _, w: tf.reduce_sum(w)})()
    dense = keras.layers.Dense(2, kernel_regularizer=penalty, activity_regularizer=penalty)
    model = chain(keras, (3,), dense, *[classes(keras).Scale()] * has_own_layer)
    model.compile(keras.optimizers.SGD(schedule()), "mse")
    agreeing(model, normal(2, 3))
    assert dense.kernel_regularizer is penalty and "get_compile_config" not in vars(model)


def test_a_loss_that_no_result_needs_may_hold_anything(keras3):
    def call(self, x):
        ones = tf.ones_like(x[:, 0, 0], "int32")
        self.add_loss(tf.reduce_sum(tf.nn.ctc_loss(ones[:, None], x, ones, ones * 2, False, blank_index=0)))
        return x * 2

    agreeing(chain(keras3, (2, 3), layer_calling(keras3, call)), normal(2, 2, 3))


def test_code_is_traced_again_if_its_graph_for_open_sizes_is_refused(keras3):
    def call(self, x):
        return tf.unique(x[0])[0] if tf.is_tensor(keras3.ops.shape(x)[1]) else x * 2

    agreeing(model_calling(keras3, call, x := normal(2, 3)), x)


def test_arguments_that_are_equal_but_of_other_types(keras3):
    layer, x = layer_calling(keras3, lambda self, x, by: x * (3 if by is True else by)), keras3.Input((2,))
    agreeing(keras3.Model(x, [layer(x, by=1), layer(x, by=True)]), normal(2, 2))


def test_a_saved_model_as_a_layer(keras3, tmp_path):
    randomize(chain(keras3, (3,), keras3.layers.Dense(2))).export(tmp_path, verbose=False)
    agreeing(chain(keras3, (3,), keras3.layers.TFSMLayer(str(tmp_path))), normal(2, 3))


def test_a_layer_that_returns_an_ordered_dict(keras):
    x = keras.Input((2,))
    parts = layer_calling(keras, lambda self, x: OrderedDict(z=x * 2, a=x + 1))(x)
    agreeing(keras.Model(x, keras.layers.Subtract()([parts["z"], parts["a"]])), normal(2, 2))


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        (lambda self, x: self.dense(x), (None, None, None, 3)),
        (lambda self, x: self.dense(tf.reshape(x, (tf.shape(x)[0], -1))), (None, 4, 5, 3)),
        (lambda self, x: self.dense(tf.add_n(tf.unstack(x, axis=2))), (None, None, 5, 3)),
        (lambda self, x: self.dense(x if x.shape[1] == 4 else -x), (None, 4, None, 3)),
    ],
)
def test_a_size_stays_open_if_the_code_allows_it(keras3, call, shape):
    model = model_calling(keras3, call, x := normal(2, 4, 5, 3), dense=keras3.layers.Dense(2))
    assert agreeing(model, x, *[normal(1, 2, 5, 3)] * (None in shape[1:])).input_shape == shape


def test_before_its_first_call_a_subclassed_model_goes_by_what_keras_remembers(keras):
    x = {"a": normal(2, 3), "b": normal(2, 3, seed=1)}
    model = model_calling(keras, lambda self, x: self.dense(x["a"] * x["b"]), x, dense=keras.layers.Dense(2))
    fast = fastinfer.from_keras(model)
    assert fast.input_names == ["a", "b"]
    assert_close(pickle.loads(pickle.dumps(fast)).predict(x), keras_result(model, x))


def test_text_layers_inside_a_subclassed_model(keras):
    words = keras.layers.TextVectorization(output_mode="tf_idf", ngrams=2)
    words.adapt(["a cat sat", "a dog sat down"])
    keys = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a cat"], [3]), -1)

    def call(self, text):
        return self.dense(self.words(text)) * tf.cast(self.keys.lookup(text), "float32")[:, None]

    x = np.array(["a cat", "The dog sat down"], object)
    model = model_calling(keras, call, x, words=words, keys=keys, dense=keras.layers.Dense(2))
    assert_close((fast := fastinfer.from_keras(model)).predict(x), keras_result(model, x))
    assert_close(pickle.loads(pickle.dumps(fast)).predict(x[::-1]), keras_result(model, x[::-1]))


def test_outputs_reach_into_traced_layers(keras):
    model = classes(keras).Tagger()
    model(IDS)
    fast = fastinfer.from_keras(model, outputs=["embed"])
    assert_close(fast.predict(IDS), np.array(model.embed(IDS)))
    assert_close(pickle.loads(pickle.dumps(fast)).predict(IDS), np.array(model.embed(IDS)))
    with pytest.raises(fastinfer.InputError, match="no layer has the name 'nothing'"):
        fastinfer.from_keras(model, outputs=["nothing"]).predict(IDS)


def test_precisions_streams_and_export(keras3, tmp_path):
    own = classes(keras3)
    project = layer_calling(keras3, lambda self, x: self.dense(x), dense=keras3.layers.Dense(128))
    recurrent = keras3.layers.RNN(own.Cell(), return_sequences=True)
    model = chain(keras3, (6, 128), recurrent, keras3.layers.Dense(128), own.Scale(), project)
    fast, x = agreeing(model), normal(2, 6, 128)
    stream, want = fast.stream(), keras_result(model, x)
    assert_close(np.stack([stream.step(x[:, t]) for t in range(6)], 1), want)
    report = fastinfer.accuracy_report(fastinfer.from_keras(model, precision="int8"), x)
    assert 0 < report.largest_error < 0.1 and report.weight_bytes < report.float32_weight_bytes / 2
    assert "model.o" in [path.name for path in fast.export(tmp_path)]


def test_a_stateful_layer_inside_a_traced_one(keras):
    (read := keras.layers.GRU(2, stateful=True)).build((2, 4, 3))
    model = chain(keras, (4, 3), layer_calling(keras, lambda self, x: self.read(x), read=read), batch_size=2)
    fast, x = agreeing(model, normal(2, 4, 3), normal(2, 4, 3, seed=1)), normal(2, 4, 3)
    fast.reset_states()
    read.reset_states()
    assert_close(fast.predict(x), keras_result(model, x))


@pytest.mark.parametrize(("policy", "tolerance"), [("float64", 1e-12), ("mixed_float16", 3e-3)])
def test_dtype_policies(keras, policy, tolerance):
    model = randomize(chain(keras, (3,), classes(keras).Scale(dtype=policy), dtype="float64"))
    x = np.random.default_rng(0).normal(size=(2, 3))
    assert_close(fastinfer.from_keras(model).predict(x), keras_result(model, x), tolerance)


def test_noise_that_a_layer_draws_stays_random(keras3):
    def sample(self, x):
        return x + keras3.random.normal(keras3.ops.shape(x), seed=self.seeds)

    fast = fastinfer.from_keras(
        chain(keras3, (500,), layer_calling(keras3, sample, seeds=keras3.random.SeedGenerator(1)))
    )
    first, second = (fast.predict(np.zeros((4, 500))) for _ in range(2))
    assert abs(first.std() - 1) < 0.1 and abs(np.mean(first * second)) < 0.1


def test_the_model_still_trains_afterwards(keras):
    def call(self, x):
        self.add_loss(tf.reduce_sum(y := self.dense(x)))
        return y

    model = chain(keras, (3,), layer_calling(keras, call, dense=keras.layers.Dense(2)))
    model(normal(2, 3))
    before = [float(loss) for loss in model.losses]
    fastinfer.from_keras(model)
    assert [float(loss) for loss in model.losses] == before and len(before) == 1


def test_a_function_in_place_of_one_layer_beside_a_traced_one(keras):
    own = classes(keras)
    model = chain(keras, (2, 4), own.Scale(3.0), own.Block())

    def scale(x, config, weights):
        return ops.tanh(x * weights[0]) * config["factor"]

    fast = agreeing(model, normal(2, 2, 4), custom_objects={"Scale": scale})
    assert [layer.class_name for layer in fast._built.saved.code.layers] == ["Block"]


def test_lora_that_is_not_merged(keras3):
    model = chain(keras3, (3,), dense := keras3.layers.Dense(4), classes(keras3).Scale())
    dense.enable_lora(2)
    agreeing(model, normal(2, 3))


@pytest.mark.slow
def test_another_backend_gets_advice():
    script = (
        "import keras, fastinfer\n"
        "own = type('Own', (keras.layers.Layer,), {'call': lambda self, x: x * 2})()\n"
        "fastinfer.from_keras(keras.Sequential([keras.Input((3,)), own]))"
    )
    pytest.importorskip("jax")
    done = subprocess.run(
        [sys.executable, "-c", script],
        env=os.environ | {"KERAS_BACKEND": "jax"},
        capture_output=True,
        text=True,
    )
    assert "KERAS_BACKEND=tensorflow" in done.stderr
