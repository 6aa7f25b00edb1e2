"""ONNX Runtime on the CPU, with all its graph optimisations."""

from collections.abc import Sequence
from functools import partial

from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.engines.route import Predict, Routes

SOURCES = convert.ONNX_FILES


def routes(case: Case, threads: int, sources: Sequence[convert.Conversion] = SOURCES) -> Routes:
    return {
        f"{source.suffix}, InferenceSession.run": partial(_session, source, case, threads)
        for source in sources
        if source.suits(case)
    }


int8_routes = partial(routes, sources=convert.ONNX_INT8)


def _session(source: convert.Conversion, case: Case, threads: int) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(source.require(case), options, ["CPUExecutionProvider"])
    run = session.run
    outputs = [port.name for port in session.get_outputs()]
    inputs = [port.name for port in session.get_inputs()]
    if len(inputs) > 1:
        return lambda arrays: run(outputs, dict(zip(inputs, arrays, strict=True)))
    (name,) = inputs
    return lambda x: run(outputs, {name: x})
