"""Writes folders.zip, the models that `folder_targets.py` damages. Run it with tests/ on PYTHONPATH."""

import shutil
import tempfile
from pathlib import Path

import keras
import tensorflow as tf
import tf_keras
from formats.saved_models.support import edit, save_module, save_session
from formats.tfjs.test_tfjs import graph_model, saved_by_tfjs


def save_keras_2(folder):
    class Double(tf_keras.layers.Layer):
        def call(self, x):
            return x * 2

    layers = tf_keras.layers
    (lookup := layers.StringLookup()).set_vocabulary(["a", "b"])
    steps = lookup, layers.Embedding(3, 2), Double(), layers.Dense(1)
    tf_keras.Sequential([tf_keras.Input((1,), dtype="string"), *steps]).save(folder)


def save_keras_3(folder):
    layers, text = keras.layers, keras.Input((1,), dtype="string")
    ids = layers.TextVectorization(vocabulary=["a"], split="character", output_sequence_length=3)(text)
    counts = layers.TextVectorization(vocabulary=["a"], ngrams=2, output_mode="count")(text)
    last = layers.SimpleRNN(2)(layers.Embedding(3, 2, mask_zero=True)(ids))
    keras.Model(text, [last, counts]).export(folder, verbose=False)


def save_checkpoint(folder):
    steps = tf_keras.Input((2, 9)), tf_keras.layers.TimeDistributed(tf_keras.layers.Dense(9))
    model, policy = tf_keras.Sequential(steps), tf.train.experimental.MaxShardSizePolicy(200)
    options = tf.train.CheckpointOptions(experimental_sharding_callback=policy)
    tf.train.Checkpoint(model=model).save(folder / "c", options)
    (folder / "checkpoint").write_text('model_checkpoint_path: "c-1"\n')
    (folder / "architecture").write_text(model.to_json())


def without_saving(meta):
    """Damage to the functions that save and restore would reach nothing."""
    functions = meta.graph_def.library.function
    for function in [x for x in functions if "__traced_" in x.signature.name]:
        functions.remove(function)


with tempfile.TemporaryDirectory() as name:
    root = Path(name)
    for save in (save_module, save_session, save_keras_2, save_keras_3):
        save(folder := root / save.__name__.replace("save", "saved"))
        edit(folder, without_saving)
    for name, save in {
        "checkpoint": save_checkpoint,
        "tfjs_layers": saved_by_tfjs,
        "tfjs_graph": graph_model,
    }.items():
        (root / name).mkdir()
        save(root / name)
    for vocabulary in root.glob("*.txt"):
        vocabulary.unlink()
    shutil.make_archive(str(Path(__file__).parent / "folders"), "zip", root)
