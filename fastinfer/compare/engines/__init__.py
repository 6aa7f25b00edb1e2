"""Every engine that can be timed. A peer's package is imported only in that peer's own process."""

from functools import partial

from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.engines import keras_calls, litert, numpy_net, onnx_runtime, open_vino, pytorch
from fastinfer.compare.engines.route import Engine, Predict, Routes

__all__ = ["ENGINES", "FLOAT32_ENGINES", "Engine", "Predict", "Routes", "engines_for"]


def _fastinfer_routes(backend: str, case: Case, threads: int) -> Routes:
    return {"predict": lambda: case.load(backend=backend, threads=threads).predict}


def _lower_precision_routes(case: Case, threads: int) -> Routes:
    return {case.precision: lambda: case.load(precision=case.precision, threads=threads).predict}


_KERAS = ("keras", "tensorflow")
_fastinfer = partial(Engine, takes_dicts=True)
_keras = partial(Engine, packages=_KERAS, takes_dicts=True)
_fast = partial(Engine, is_fast=True)
_rounding = partial(_fast, is_exact=False)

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
        _rounding("fastinfer-lower", "fastinfer, lower precision", _lower_precision_routes, takes_dicts=True),
        _rounding(
            "litert-int8", "LiteRT, int8", litert.int8_routes, ("ai_edge_litert",), convert.LITERT_INT8
        ),
        _rounding(
            "onnxruntime-int8",
            "ONNX Runtime, int8",
            onnx_runtime.int8_routes,
            ("onnxruntime",),
            convert.ONNX_INT8,
        ),
    )
}
FLOAT32_ENGINES = [name for name, engine in ENGINES.items() if engine.is_exact]


def engines_for(precision: str) -> list[str]:
    """The names of the engines that show what a precision gains."""
    if precision == "float32":
        return FLOAT32_ENGINES
    return ["fastinfer-lower", "fastinfer", *(name for name in ENGINES if name.endswith(f"-{precision}"))]
