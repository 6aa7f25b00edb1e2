"""Models to save in TensorFlow's formats, and ways to compare what comes back."""

import io
import pickle

import numpy as np
from reference import assert_close, normal

import fastinfer

WORDS = np.array([b"b", b"caf\xc3\xa9", b"?", b"a"], object)


def unpickled(model):
    """A copy, from a pickle that names nothing of fastinfer's that may move."""

    class Strict(pickle.Unpickler):
        def find_class(self, module, name):
            assert module.startswith(("numpy", "fastinfer.pickling")), (module, name)
            return super().find_class(module, name)

    return Strict(io.BytesIO(pickle.dumps(model))).load()


def assert_signature_agrees(folder, *calls, signature="serving_default"):
    """The model and its pickle give what TensorFlow does, in one call after the other."""
    import tensorflow as tf

    loaded, model = tf.saved_model.load(folder), fastinfer.load(folder, signature=signature)
    twin = unpickled(model)
    for x in calls:
        results = loaded.signatures[signature](**{key: tf.constant(each) for key, each in x.items()})
        for each in (model, twin):
            assert_close(each.predict(x), {key: np.asarray(y) for key, y in results.items()})
    return model


def randomize(model):
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.1, 1, np.shape(x)).astype(x.dtype) for x in model.get_weights()])
    return model


def assert_same_arrays(actual, expected):
    assert [np.shape(x) for x in actual] == [np.shape(x) for x in expected]
    for found, wanted in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(found, wanted)


def varied_model(keras, shares=True):
    """Nested, wrapped, shared, frozen, recurrent and attention layers."""
    layers = keras.layers
    shared = layers.Dense(4)
    inner_input = keras.Input((3, 4))
    inner = keras.Model(
        inner_input, layers.BatchNormalization()((shared if shares else layers.Dense(4))(inner_input))
    )
    frozen = keras.Sequential([keras.Input((3, 4)), layers.Dense(4), layers.Dropout(0.5), layers.Dense(4)])
    frozen.trainable = False
    first = x = keras.Input((3, 4))
    for layer in (
        shared,
        inner,
        frozen,
        layers.Bidirectional(layers.LSTM(2, return_sequences=True)),
        layers.RNN(layers.GRUCell(4), return_sequences=True),
        layers.TimeDistributed(layers.Dense(4)),
        layers.Dense(4, activation=layers.PReLU()),
        layers.DepthwiseConv1D(1),
        layers.SeparableConv1D(4, 1),
        normalization := layers.Normalization(),
        layers.LayerNormalization(),
    ):
        x = layer(x)
    x = layers.MultiHeadAttention(2, 2)(x, x * 2)
    x = layers.AdditiveAttention()([x, x])
    model = keras.Model(first, x)
    model(np.ones((1, 3, 4), "float32"))  # only a call builds an activation
    randomize(model)
    normalization.finalize_state()  # Keras 3 would go on with the statistics from before
    return model


def edit(folder, change):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    message = SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    change(message.meta_graphs[0])
    (folder / "saved_model.pb").write_bytes(message.SerializeToString())


def lookup_tables(folder):
    """Tables that are filled from constants and from files."""
    import tensorflow as tf

    (folder / "words.txt").write_bytes(b"a\r\nb\r\ncaf\xc3\xa9")
    (folder / "pairs.txt").write_bytes(b"7,a\n9,b\n1,?\n")
    from_file = tf.lookup.TextFileInitializer
    initializers = [
        tf.lookup.KeyValueTensorInitializer(["a", "b", "a"], tf.constant([5, 6, 5], tf.int64)),
        from_file(str(folder / "words.txt"), tf.string, -2, tf.int64, -1, value_index_offset=2),
        from_file(
            str(folder / "pairs.txt"),
            tf.string,
            1,
            tf.int64,
            0,
            vocab_size=2,
            delimiter=",",
            value_index_offset=1,
        ),
    ]
    return [tf.lookup.StaticHashTable(initializer, -1) for initializer in initializers]


def save_module(folder, width=4):
    import tensorflow as tf

    module = tf.Module()
    module.weight = tf.Variable(np.linspace(-1, 1, width, dtype="float32"), name="weight")
    module.tables = [
        *lookup_tables(folder.parent),
        tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0),
    ]
    module.tables[-1].insert(["b", "?"], tf.constant([3, 4], tf.int64))
    offset = tf.constant([1.0, 2.0])

    @tf.function(
        input_signature=[tf.TensorSpec([None, 3, width], name="x"), tf.TensorSpec([], tf.int32, "n")]
    )
    def numbers(x, n):
        x = tf.while_loop(
            lambda i, x: i < n, lambda i, x: (i + 1, x * module.weight + 1), (0, x), maximum_iterations=5
        )[1]
        values, indices = tf.math.top_k(tf.split(x, 3, axis=1)[2], 2)
        return {"values": values + offset, "indices": indices}

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def ids(words):
        return {"ids": tf.stack([table.lookup(words) for table in module.tables])}

    tf.saved_model.save(module, folder, {"numbers": numbers, "ids": ids})
    return folder


def save_session(folder):
    """Gives an input and its results for each signature."""
    import tensorflow as tf

    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x, words = v1.placeholder("float32", (None, 3, 4)), v1.placeholder("string", (None,))
        old = v1.get_variable("old", (4,), use_resource=False)
        new = v1.get_variable("new", (4,), use_resource=True)
        [part] = v1.get_variable("whole", (4,), partitioner=v1.fixed_size_partitioner(1))
        halves = tf.split(x, 2)
        y = (halves[0] * old + new) * part + halves[1]
        ids = tf.stack([table.lookup(words) for table in lookup_tables(folder.parent)])
        v1.train.AdamOptimizer().minimize(tf.reduce_sum(y))
        session.run([v1.global_variables_initializer(), v1.tables_initializer()])
        signature = v1.saved_model.predict_signature_def
        builder = v1.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(
            session,
            ["serve"],
            {
                "serving_default": signature({"x": x, "words": words}, {"y": y, "ids": ids}),
                "inner": signature({"x": x, "half": halves[1]}, {"y": y}),
            },
            assets_collection=v1.get_collection(v1.GraphKeys.ASSET_FILEPATHS),
            main_op=v1.tables_initializer(),
        )
        builder.save()
        rows, half = normal(2, 3, 4), normal(1, 3, 4, seed=1)
        return {
            "serving_default": (
                {"x": rows, "words": WORDS},
                session.run({"ids": ids, "y": y}, {x: rows, words: WORDS}),
            ),
            "inner": ({"x": rows, "half": half}, session.run({"y": y}, {x: rows, halves[1]: half})),
        }
