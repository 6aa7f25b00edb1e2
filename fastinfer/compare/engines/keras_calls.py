"""The ways to call a model in Keras and TensorFlow themselves."""

from functools import cache, partial
from typing import Any

from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.engines.route import Predict, Routes
from fastinfer.compare.keras_models import load_keras
from fastinfer.util.nest import flatten, map_structure


def predict_routes(case: Case, threads: int) -> Routes:
    def build() -> Predict:
        return partial(load_keras(case, "keras").predict, batch_size=case.batch, verbose=0)

    return {"as one batch": build}


def on_batch_routes(case: Case, threads: int) -> Routes:
    return {"predict_on_batch": lambda: load_keras(case, "keras").predict_on_batch}


def direct_routes(case: Case, threads: int) -> Routes:
    def build() -> Predict:
        model = load_keras(case, "keras")
        return lambda x: map_structure(lambda y: y.numpy(), model(x, training=False))

    return {"eager": build}


def graph_mode_routes(case: Case, threads: int) -> Routes:
    def build() -> Predict:
        import tensorflow as tf
        import tf_keras

        path = convert.TF_KERAS.require(case)
        tf.compat.v1.disable_eager_execution()
        tf_keras.backend.clear_session()  # or the one global graph would keep every earlier model
        predict = partial(tf_keras.models.load_model(path, compile=False).predict, batch_size=case.batch)
        # In this mode, Keras would take a dict's keys for the names of layers.
        return (lambda x: predict(flatten(x))) if case.keys else predict

    return {"as one batch": build}


def function_routes(jit_compile: bool, case: Case, threads: int) -> Routes:
    load = cache(partial(load_keras, case))

    def build(freeze: bool) -> Predict:
        import tensorflow as tf

        function = convert.traced(case, load(), jit_compile and not freeze)
        if freeze:
            signature = function.input_signature
            function = tf.function(convert.frozen(function), signature, jit_compile=jit_compile)
        concrete = function.get_concrete_function()
        to_tensor = tf.convert_to_tensor

        def predict_one(x: Any) -> Any:
            return [y.numpy() for y in concrete(to_tensor(x))]

        def predict_many(inputs: Any) -> Any:
            return [y.numpy() for y in concrete(*map(to_tensor, inputs))]

        return predict_one if len(case.shapes) == 1 else predict_many

    return {"concrete function": partial(build, False), "frozen weights": partial(build, True)}
