"""LiteRT, formerly TensorFlow Lite, with its XNNPACK delegate.

The newer `CompiledModel` interface reaches the same kernels through more Python, so it is no route.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastinfer.compare import convert
from fastinfer.compare.case import Case
from fastinfer.compare.engines.route import Predict, Routes

SOURCES = convert.LITERT_FILES


def routes(case: Case, threads: int, sources: Sequence[convert.Conversion] = SOURCES) -> Routes:
    return {
        f"{source.suffix}, {kernels}": partial(_interpreter, source, case, threads, latest_kernels)
        for source in sources
        if source.suits(case)
        for kernels, latest_kernels in (("XNNPACK", False), ("XNNPACK with its newest operators", True))
    }


int8_routes = partial(routes, sources=convert.LITERT_INT8)


def _interpreter(source: convert.Conversion, case: Case, threads: int, latest_kernels: bool) -> Predict:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(
        source.require(case),
        num_threads=threads,
        experimental_default_delegate_latest_features=latest_kernels,
    )
    interpreter.allocate_tensors()
    inputs = [port["index"] for port in interpreter.get_input_details()]
    outputs = [port["index"] for port in interpreter.get_output_details()]
    write, invoke, read = interpreter.set_tensor, interpreter.invoke, interpreter.get_tensor
    first_input, first_output, last_output = inputs[0], outputs[0], outputs[-1]

    # A loop over one or two ports would be a tenth of a small model's time.
    def one_to_one(x: Any) -> Any:
        write(first_input, x)
        invoke()
        return read(first_output)

    def one_to_two(x: Any) -> Any:
        write(first_input, x)
        invoke()
        return read(first_output), read(last_output)

    def general(x: Any) -> Any:
        for index, array in zip(inputs, x if len(inputs) > 1 else [x], strict=True):
            write(index, array)
        invoke()
        return [read(index) for index in outputs]

    predict = {(1, 1): one_to_one, (1, 2): one_to_two}.get((len(inputs), len(outputs)), general)
    if source is not convert.LITERT_FUSED:
        return predict

    def from_zero_state(x: Any) -> Any:
        interpreter.reset_all_variables()  # the fused LSTM keeps its state between calls
        return predict(x)

    return from_zero_state
