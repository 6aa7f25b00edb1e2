"""A Keras file is served under the names that a real export of it has."""

import numpy as np
import pytest

from fastinfer import from_keras, load
from fastinfer.errors import InputError
from fastinfer.serve.signature import Renames, Signature

ONE, TWO = np.ones((1, 2), "float32"), np.ones((1, 3), "float32")


def exported(keras, model, folder):
    """The shapes of a row of each input and output, by name."""
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    (model.export if keras.__name__ == "keras" else model.save)(str(folder))
    (graph,) = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs
    signature = graph.signature_def["serving_default"]
    return [
        {name: [dim.size for dim in x.tensor_shape.dim[1:]] for name, x in side.items()}
        for side in (signature.inputs, signature.outputs)
    ]


def derived(model):
    signature = Signature.of(model, Renames("m", {}))
    return [{name: list(x.shape[1:]) for name, x in side.items()} for side in vars(signature).values()]


@pytest.mark.parametrize("kind", ["sequential", "list", "dict", "nested"])
def test_a_file_has_the_names_of_its_export(keras, tmp_path, kind):
    a, b, shared = keras.Input((1,), name="B-1.x"), keras.Input((2,), name="a"), keras.layers.ReLU(name="z")
    if kind == "sequential":
        model = keras.Sequential([keras.layers.Dense(1, input_shape=(1,))])
    elif kind == "list":
        model = keras.Model([a, b], [shared(a), shared(b)])
    elif kind == "dict":
        model = keras.Model({"p": a, "q": b}, {"y": shared(a), "x": keras.layers.ReLU(name="w")(b)})
    else:
        model = keras.Model(x := keras.Input((1,)), keras.Model(a, [shared(a), keras.layers.Dense(3)(a)])(x))
    model.save(path := str(tmp_path / "model.keras"))
    assert derived(load(path)) == exported(keras, keras.models.load_model(path), tmp_path / "export")


@pytest.mark.parametrize("x", [ONE, [ONE, TWO], {"q": ONE, "p": TWO}], ids=["one", "list", "dict"])
def test_so_does_a_subclassed_model(keras, tmp_path, x):
    import tensorflow as tf

    class Scale(keras.Model):
        def call(self, features):
            return tf.nest.map_structure(lambda each: each @ tf.ones((each.shape[1],) * 2), features)

    (model := Scale())(x)
    (ours := from_keras(model)).predict(x)
    assert derived(ours) == exported(keras, model, tmp_path)


def test_unnamed_inputs_also_answer_to_the_names_in_an_export_from_training(keras3, tmp_path):
    first = keras3.Input((1,))
    for _ in range(100):  # so that the two numbers differ in their digits
        keras3.KerasTensor(())
    second = keras3.Input((2,))
    model = keras3.Model([second, first], keras3.layers.Concatenate()([first, second]))
    model.save(tmp_path / "model.keras")
    signature, (shapes, _) = (
        Signature.of(load(tmp_path / "model.keras"), Renames("m", {})),
        exported(keras3, model, tmp_path / "export"),
    )
    assert [shapes[key] for key in signature.keys_in(shapes)] == [[2], [1]]
    with pytest.raises(InputError, match="takes the inputs"):
        signature.keys_in([next(iter(shapes)), next(iter(signature.inputs))])
