"""Signatures of `tf.Module`s, of TensorFlow 1 and of Keras 3's `export`, against TensorFlow's own results."""

import pickle

import numpy as np
import pytest
from formats.saved_models.support import assert_same_arrays, assert_signature_agrees, save_session
from reference import assert_close, normal, randomize

import fastinfer
from fastinfer import InputError, UnsupportedError

tf = pytest.importorskip("tensorflow")
Spec, v1 = tf.TensorSpec, tf.compat.v1


def save(folder, function, *specs, **tracked):
    module = tf.Module()
    for name, value in tracked.items():
        setattr(module, name, value)
    tf.saved_model.save(module, folder, tf.function(function, specs, autograph=False))
    return folder


def test_scalars_and_inputs_of_any_rank(tmp_path):
    w = tf.Variable(2.0)
    save(tmp_path / "a", lambda x, n: x * w + tf.cast(n, "float32"), Spec([]), Spec([], "int32"), w=w)
    assert_signature_agrees(tmp_path / "a", {"x": 1.5, "n": np.int32(3)})
    save(tmp_path / "b", lambda x: x * w, Spec(None), w=w)
    assert_signature_agrees(tmp_path / "b", *({"x": normal(*shape)} for shape in [(3,), (2, 3, 4), (1, 2)]))


def test_no_rows_for_a_result_that_is_made_of_all_rows(tmp_path):
    model = fastinfer.load(save(tmp_path, lambda x: tf.reduce_sum(x, 0), Spec([None, 3])))
    with pytest.raises(InputError, match="no rows"):
        model.predict(normal(0, 3))


def test_sizes_that_only_the_weights_settle(tmp_path):
    kernel, matrix = tf.Variable(normal(2, 2, 3, 4)), tf.Variable(normal(5, 2))

    def both(x, y):
        return tf.nn.conv2d(x, kernel, 1, "SAME"), y @ matrix

    save(tmp_path, both, Spec([None] * 4), Spec([None, None]), kernel=kernel, matrix=matrix)
    model = assert_signature_agrees(tmp_path, {"x": normal(2, 4, 5, 3), "y": normal(2, 5)})
    with pytest.raises(InputError, match="inner sizes"):
        model.predict({"x": normal(2, 4, 5, 3), "y": normal(2, 6)})


def test_a_signature_is_one_call_however_many_rows_it_gets(tmp_path):
    def compare(q, k):
        return {"scores": q @ tf.transpose(k), "mean": tf.reduce_mean(q), "centred": q - tf.reduce_mean(q, 0)}

    save(tmp_path, compare, Spec([None, 3]), Spec([None, 3]))
    sizes = [(70, 70), (2, 5), (1, 2)]
    assert_signature_agrees(tmp_path, *({"q": normal(a, 3), "k": normal(b, 3, seed=1)} for a, b in sizes))


def test_strings_as_lists_and_beside_scalars(tmp_path):
    (words := tmp_path / "words.txt").write_text("x\ny\nz\n")
    table = tf.lookup.StaticVocabularyTable(
        tf.lookup.TextFileInitializer(str(words), "string", -2, "int64", -1), 3
    )
    save(tmp_path / "a", lambda s: table.lookup(s), Spec([None], "string"), table=table)
    assert_signature_agrees(tmp_path / "a", {"s": ["y", "q", "zz"]}, {"s": ["x"]})
    specs = Spec([None], "string"), Spec([], "string")
    save(tmp_path / "b", lambda s, one: table.lookup(s) * table.lookup(one), *specs, table=table)
    assert_signature_agrees(tmp_path / "b", {"s": ["y", "q", "zz"], "one": "z"})


def test_outputs_leave_out_what_cannot_run(tmp_path):
    def classify(x):
        label = tf.gather(["no", "yes"], tf.argmax(x, 1))
        return {"label": label, "scores": tf.nn.softmax(x)}

    save(tmp_path, classify, Spec([None, 2]))
    with pytest.raises(UnsupportedError, match=r"'label' is made of strings.*outputs="):
        fastinfer.load(tmp_path)
    with pytest.raises(InputError, match=r"no output 'score', but \['label', 'scores'\]"):
        fastinfer.load(tmp_path, outputs=["score"])
    x = normal(3, 2)
    assert_close(fastinfer.load(tmp_path, outputs=["scores"]).predict(x), tf.nn.softmax(x).numpy())


def test_a_variable_that_each_call_assigns_is_a_state(tmp_path):
    total, calls = tf.Variable(5.0), tf.Variable(0)

    def add(x):
        calls.assign_add(1)
        return total.assign_add(tf.reduce_sum(x)) + x

    save(tmp_path, add, Spec([None]), total=total, calls=calls)
    assert_signature_agrees(tmp_path, {"x": normal(2)}, {"x": normal(3)})


def test_random_numbers_stay_random(tmp_path):
    generator = tf.random.Generator.from_seed(1)
    save(tmp_path / "a", lambda x: x + generator.normal(tf.shape(x)), Spec([None]), generator=generator)
    model = fastinfer.load(tmp_path / "a")
    first, second = (model.predict(np.zeros(4000))["output_0"] for _ in range(2))
    assert abs(first.std() - 1) < 0.1 and abs(np.corrcoef(first, second)[0, 1]) < 0.1
    save(tmp_path / "b", lambda x: tf.random.categorical(x, 2), Spec([None, 3]))
    with pytest.raises(UnsupportedError, match="random"):
        fastinfer.load(tmp_path / "b")


def test_files_python_and_printing_are_never_run(tmp_path, capfd):
    written = tmp_path / "written.txt"

    def write(x):
        tf.io.write_file(str(written), "text")
        return x

    def read(x):
        return x + tf.strings.to_number(tf.io.read_file(str(written)))

    def call(x):
        return tf.numpy_function(np.sin, [x], "float32")

    for function, reason in [(write, "writes files"), (read, "reads or writes"), (call, "runs Python")]:
        with pytest.raises(UnsupportedError, match=reason):
            fastinfer.load(save(tmp_path / function.__name__, function, Spec([None])))

    def show(x):
        tf.print("shown", x)
        tf.print("text", output_stream=f"file://{written}")
        return x + 1

    model = fastinfer.load(save(tmp_path / "show", show, Spec([None])))
    assert model.predict([1.0])["output_0"] == [2]
    assert not written.exists() and "shown" not in "".join(capfd.readouterr())


def test_a_folder_without_signatures_runs_by_its_call(tmp_path):
    module, x = tf.Module(), normal(2, 3)
    module.w = tf.Variable(normal(3, 2))
    module.__call__ = tf.function(
        lambda x, training=False, twice=False: x @ module.w * (1 + twice) + training
    )
    for training in (True, False):
        module.__call__.get_concrete_function(Spec([None, 3]), training)
    tf.saved_model.save(module, tmp_path, {})
    assert_close(fastinfer.load(tmp_path).predict(x), x @ module.w.numpy())
    module.__call__.get_concrete_function(Spec([None, 3]), twice=True)
    tf.saved_model.save(module, tmp_path, {})
    with pytest.raises(UnsupportedError, match="several that differ"):
        fastinfer.load(tmp_path)


def test_tensorflow_1(tmp_path):
    for signature, (x, want) in save_session(tmp_path / "model").items():
        assert_close(fastinfer.load(tmp_path / "model", signature=signature).predict(x), want)


def test_a_module_of_tensorflow_1s_hub_with_a_partitioned_variable(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder("float32", (None, 200))
        y = x @ tf.convert_to_tensor(v1.get_variable("w", (200, 2), partitioner=v1.fixed_size_partitioner(3)))
        session.run(v1.global_variables_initializer())
        builder, signature = v1.saved_model.Builder(str(tmp_path)), v1.saved_model.predict_signature_def
        builder.add_meta_graph_and_variables(session, ["train"], {"default": signature({"x": x}, {"y": -y})})
        builder.add_meta_graph([], {"default": signature({"x": x}, {"y": y})})
        builder.save()
        want = session.run({"y": y}, {x: normal(2, 200)})
    assert_close(fastinfer.load(tmp_path, signature="default").predict(normal(2, 200)), want)


def test_keras_3_with_dicts_weights_and_an_export_to_c(keras3, tmp_path):
    layers = keras3.layers
    inputs = {"z": keras3.Input((3,), name="z"), "a": keras3.Input((2,), dtype="int32", name="a")}
    parts = [layers.BatchNormalization()(inputs["z"]), layers.Flatten()(layers.Embedding(5, 2)(inputs["a"]))]
    both = layers.Dropout(0.5)(layers.Concatenate()(parts))
    model = randomize(keras3.Model(inputs, {"p": layers.Dense(2)(both), "q": layers.Dense(1)(both)}))
    model.export(tmp_path / "model", verbose=False)
    x = {"z": normal(2, 3), "a": np.int32([[1, 4], [0, 2]])}
    fast = assert_signature_agrees(tmp_path / "model", x)
    assert (fast.input_names, fast.output_names) == (["a", "z"], ["p", "q"])
    assert_same_arrays(fast.get_weights(), model.get_weights())
    fast.set_weights(randomize(model, seed=1).get_weights())
    assert_close(pickle.loads(pickle.dumps(fast)).predict(x), {k: y.numpy() for k, y in model(x).items()})
    assert "model.o" in [path.name for path in fast.export(tmp_path / "c")]


def test_keras_3_with_text_and_crossings(keras3, tmp_path):
    layers, text = keras3.layers, keras3.Input((1,), dtype="string", name="text")
    number = keras3.Input((1,), dtype="int64", name="number")
    outputs = [layers.HashedCrossing(7)([text, number])]
    for settings in (
        {"output_mode": "multi_hot"},
        {"output_mode": "tf_idf"},
        {"output_mode": "count", "ngrams": (3, 1, 2)},
        {"ngrams": 2},
        {"split": "character", "output_sequence_length": 9},
    ):
        (vectorize := layers.TextVectorization(**settings)).adapt(["the cat sat", "a café, the cat!"])
        outputs.append(vectorize(text))
    keras3.Model([number, text], outputs).export(tmp_path, verbose=False)
    texts = np.array([["The cat the cat sat"], [""], ["café zzz sat"]], object)
    assert_signature_agrees(tmp_path, {"text": texts, "number": np.array([[3], [-1], [2**40]])})
