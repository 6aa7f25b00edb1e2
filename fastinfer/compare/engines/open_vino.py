"""OpenVINO, held to float32. Left alone, it drops to bfloat16 on a CPU that has it."""

import sys
from functools import partial
from typing import Any

from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.engines.route import Predict, Routes

SOURCES = (*convert.ONNX_FILES, convert.LITERT)


def routes(case: Case, threads: int) -> Routes:
    return {
        f"{source.suffix}, {api}": partial(build, source, case, threads)
        for source in SOURCES
        if source.suits(case)
        for api, build in {"the request's own tensors": _copying, "shared inputs": _sharing}.items()
    }


def _request(source: convert.Conversion, case: Case, threads: int) -> Any:
    # Importing OpenVINO's converter sends a usage event. The runtime reads these formats without it.
    modules: dict[str, Any] = sys.modules
    modules["openvino.tools.ovc"] = modules["openvino_telemetry"] = None
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    return openvino.Core().compile_model(source.require(case), "CPU", settings).create_infer_request()


def _copying(source: convert.Conversion, case: Case, threads: int) -> Predict:
    request = _request(source, case, threads)
    inputs = [tensor.data for tensor in request.input_tensors]
    outputs = request.output_tensors

    def predict(x: Any) -> Any:
        for buffer, array in zip(inputs, x if len(inputs) > 1 else [x], strict=True):
            buffer[...] = array
        request.infer(share_outputs=True)
        return [tensor.data.copy() for tensor in outputs]

    return predict


def _sharing(source: convert.Conversion, case: Case, threads: int) -> Predict:
    infer = _request(source, case, threads).infer
    return lambda x: infer(x, share_inputs=True).to_tuple()
