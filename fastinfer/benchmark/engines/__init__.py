"""Every engine that can be timed. A peer's package is imported only in that peer's own process."""

from functools import partial

import fastinfer
from fastinfer.benchmark import convert
from fastinfer.benchmark.case import Case
from fastinfer.benchmark.engines import keras_calls, litert, numpy_net, onnx_runtime, open_vino, pytorch
from fastinfer.benchmark.engines.route import Engine, Predict, Routes

__all__ = ["ENGINES", "Engine", "Predict", "Routes"]


def _fastinfer_routes(backend: str, case: Case, threads: int) -> Routes:
    return {"predict": lambda: fastinfer.load(case.model, backend=backend, threads=threads).predict}


_KERAS = ("keras", "tensorflow")
_fastinfer = partial(Engine, takes_dicts=True)
_keras = partial(Engine, packages=_KERAS, takes_dicts=True)
_fast = partial(Engine, is_fast=True)

ENGINES = {
    engine.name: engine
    for engine in (
        _fastinfer("fastinfer", "fastinfer", partial(_fastinfer_routes, "auto"), is_fast=True),
        _fastinfer("fastinfer-numba", "fastinfer, plain Numba", partial(_fastinfer_routes, "numba")),
        _keras("keras-predict", "Keras predict", keras_calls.predict_routes),
        _keras("keras-on-batch", "Keras predict_on_batch", keras_calls.on_batch_routes),
        _keras("keras-call", "Keras model(x)", keras_calls.direct_routes),
        _keras(
            "tf-keras",
            "tf-keras predict, eager off",
            keras_calls.graph_mode_routes,
            packages=("tf_keras",),
            conversions=(convert.TF_KERAS,),
        ),
        Engine("tf-function", "tf.function", partial(keras_calls.function_routes, False), _KERAS),
        _fast("xla", "tf.function with XLA", partial(keras_calls.function_routes, True), _KERAS),
        Engine("numpy", "NumPy", numpy_net.routes),
        _fast("litert", "LiteRT", litert.routes, ("ai_edge_litert",), litert.SOURCES),
        _fast("onnxruntime", "ONNX Runtime", onnx_runtime.routes, ("onnxruntime",), onnx_runtime.SOURCES),
        _fast("openvino", "OpenVINO", open_vino.routes, ("openvino",), open_vino.SOURCES),
        _fast("pytorch", "PyTorch", pytorch.routes, ("torch",)),
    )
}
