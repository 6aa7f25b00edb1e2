"""Makes the files that engines need: Keras's reference results, and the model in each peer's format.

Every graph has a fixed batch size, which lets a peer fold its shape arithmetic and plan its memory.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from fastinfer.compare.case import CHECKED_INPUTS, Case, Declined
from fastinfer.compare.keras_models import load_keras, load_tf_keras
from fastinfer.compare.spellings import RESPELLED_CLASSES, erf_gelu, load_respelled
from fastinfer.util.nest import flatten

REVISION = 3  # part of the key of stored conversions: raise it when they would come out differently

_RECURRENT = frozenset({"LSTM", "GRU", "SimpleRNN"})
_ONNX_OPSET = 18


@dataclass(frozen=True)
class Conversion:
    suffix: str
    write: Callable[[Case, Path], None]
    packages: tuple[str, ...] = ("tensorflow",)
    only_for: frozenset[str] | None = None  # layer classes; without any of them it would add nothing
    any_batch: bool = False  # one file serves every batch size and dtype

    def suits(self, case: Case) -> bool:
        return self.only_for is None or bool(self.only_for & case.classes)

    def path(self, case: Case) -> Path:
        return case.folder / f"model.{self.suffix}" if self.any_batch else case.file(self.suffix)

    def failure_note(self, case: Case) -> Path:
        """The file that says why this conversion failed, so that it is tried only once."""
        return Path(f"{self.path(case)}.failed")

    def require(self, case: Case) -> str:
        if self.path(case).exists():
            return str(self.path(case))
        if self.failure_note(case).exists():
            raise Declined(f"the conversion failed: {self.failure_note(case).read_text()}")
        raise Declined(f"the conversion needs {' and '.join(self.packages)}")

    def run(self, case: Case) -> None:
        unfinished = case.folder / f"unfinished.{self.path(case).name}"
        self.write(case, unfinished)
        unfinished.replace(self.path(case))


def traced(case: Case, model: Any, jit_compile: bool = False) -> Any:
    """The model as a `tf.function` of flat inputs of fixed shape, which returns a flat list."""
    import tensorflow as tf

    def forward(*inputs: Any) -> list[Any]:
        cast = [tf.cast(x, dtype) for x, dtype in zip(inputs, case.dtypes, strict=True)]
        results = flatten(model(case.structured(cast), training=False))
        return [tf.identity(result) for result in results]

    ports = enumerate(zip(case.shapes, case.fed_dtypes, strict=True))
    signature = [tf.TensorSpec(shape, dtype, name=f"x{index}") for index, (shape, dtype) in ports]
    return tf.function(forward, input_signature=signature, jit_compile=jit_compile, autograph=False)


def frozen(function: Any) -> Any:
    """A traced function with its weights as constants."""
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    return convert_variables_to_constants_v2(function.get_concrete_function(), lower_control_flow=False)


def load_unrolled(case: Case) -> Any:
    model = load_keras(case)
    for layer in model._flatten_layers():
        if hasattr(layer, "unroll"):
            layer.unroll = True
    return model


def _write_reference(case: Case, path: Path) -> None:
    model = load_keras(case)
    results = [model.predict_on_batch(case.structured(arrays)) for arrays in case.pool()[:CHECKED_INPUTS]]
    np.savez(path, *flatten(results))


def _write_tf_keras(case: Case, path: Path) -> None:
    load_tf_keras(case).save(str(path))


def _litert_writer(load: Callable[[Case], Any], fuse_loops: bool = False) -> Callable[[Case, Path], None]:
    def write(case: Case, path: Path) -> None:
        import tensorflow as tf

        model = load(case)
        function = traced(case, model)
        # Freezing would inline the function by which the converter knows an LSTM.
        arguments = ([function.get_concrete_function()], model) if fuse_loops else ([frozen(function)],)
        converter = tf.lite.TFLiteConverter.from_concrete_functions(*arguments)
        path.write_bytes(converter.convert())

    return write


def _onnx_writer(load: Callable[[Case], Any]) -> Callable[[Case, Path], None]:
    def write(case: Case, path: Path) -> None:
        import tensorflow as tf
        import tf2onnx

        usual_gelu = tf.nn.gelu

        def gelu(x: Any, approximate: bool = False) -> Any:
            return usual_gelu(x, True) if approximate else erf_gelu(x)

        function = traced(case, load(case))
        with mock.patch.object(tf.nn, "gelu", gelu):
            # tf2onnx would make an input of each constant tensor that a layer holds, as Normalization does.
            if any(x.dtype != tf.resource for x in function.get_concrete_function().captured_inputs):
                whole = frozen(function)
                function = tf.function(lambda *x: whole(*x), function.input_signature, autograph=False)
            tf2onnx.convert.from_function(
                function, function.input_signature, opset=_ONNX_OPSET, output_path=str(path)
            )

    return write


def _write_litert_int8(is_static: bool, case: Case, path: Path) -> None:
    import tensorflow as tf

    converter = tf.lite.TFLiteConverter.from_concrete_functions([frozen(traced(case, load_keras(case)))])
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if is_static:
        converter.representative_dataset = case.pool
    path.write_bytes(converter.convert())


def _write_onnx_int8(is_static: bool, case: Case, path: Path) -> None:
    from onnxruntime import quantization

    if not ONNX.path(case).exists():
        ONNX.run(case)
    if not is_static:
        quantization.quantize_dynamic(ONNX.path(case), path, per_channel=True)
        return
    feeds = iter([{f"x{i}": x for i, x in enumerate(arrays)} for arrays in case.pool()])
    samples = SimpleNamespace(get_next=lambda: next(feeds, None))
    quantization.quant_pre_process(
        ONNX.path(case), path, skip_symbolic_shape=True
    )  # folds the normalisations
    # Without its reduced range, sums saturate on a CPU that lacks VNNI.
    settings = {"per_channel": True, "reduce_range": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quantize_static(path, path, samples, **settings)


_WITH_ONNX = ("tensorflow", "tf2onnx")

REFERENCE = Conversion("reference.npz", _write_reference)
TF_KERAS = Conversion("tf-keras.h5", _write_tf_keras, ("tf_keras",), any_batch=True)
LITERT = Conversion("tflite", _litert_writer(load_keras))
LITERT_UNROLLED = Conversion("unrolled.tflite", _litert_writer(load_unrolled), only_for=_RECURRENT)
LITERT_FUSED = Conversion(
    "fused.tflite", _litert_writer(load_tf_keras, fuse_loops=True), ("tf_keras",), frozenset({"LSTM"})
)
LITERT_RESPELLED = Conversion("respelled.tflite", _litert_writer(load_respelled), only_for=RESPELLED_CLASSES)
ONNX = Conversion("onnx", _onnx_writer(load_keras), _WITH_ONNX)
ONNX_FUSED = Conversion("fused.onnx", _onnx_writer(load_tf_keras), (*_WITH_ONNX, "tf_keras"), _RECURRENT)
ONNX_RESPELLED = Conversion("respelled.onnx", _onnx_writer(load_respelled), _WITH_ONNX, RESPELLED_CLASSES)

LITERT_FILES = (LITERT, LITERT_UNROLLED, LITERT_FUSED, LITERT_RESPELLED)
ONNX_FILES = (ONNX, ONNX_FUSED, ONNX_RESPELLED)
_SCALINGS = {"dynamic-int8": False, "static-int8": True}
LITERT_INT8 = tuple(
    Conversion(f"{name}.tflite", partial(_write_litert_int8, x)) for name, x in _SCALINGS.items()
)
ONNX_INT8 = tuple(
    Conversion(f"{name}.onnx", partial(_write_onnx_int8, x), (*_WITH_ONNX, "onnxruntime"))
    for name, x in _SCALINGS.items()
)
BY_SUFFIX = {
    each.suffix: each for each in (REFERENCE, TF_KERAS, *LITERT_FILES, *ONNX_FILES, *LITERT_INT8, *ONNX_INT8)
}
