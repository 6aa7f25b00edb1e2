"""The fixed table of what a Lambda layer may call. A name from a file is only ever a key into it."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from typing import Any

from fastinfer.layers.normalization import KERAS_EPSILON

REQUIRED: Any = object()


@dataclass(frozen=True)
class Callee:
    operation: str  # in the table of operations
    operands: int  # how many of the parameters it takes by position
    parameters: dict[str, Any]  # with their defaults


def _callees(rows: dict[str, str]) -> dict[str, Callee]:
    """A key lists names, as name or name:operation. A value lists the operands, "|", and the settings."""
    table = {}
    for names, signature in rows.items():
        words = [word.partition("=") for word in signature.replace("|", " ").split()]
        parameters = {name: ast.literal_eval(default) if default else REQUIRED for name, _, default in words}
        for name, _, operation in (each.partition(":") for each in names.split()):
            operands = len(signature.partition("|")[0].split())
            table[name] = Callee(operation or name.rpartition(".")[2], operands, parameters)
    return table


_OF_ONE = "abs cos exp log round sign sin square tanh sigmoid"
_OF_TWO = "equal not_equal greater greater_equal less less_equal maximum minimum"
_REDUCTION = "| axis=None keepdims=False"

# What the backend module and keras.ops agree on. In a file of Keras 3, `K` may be either.
_AGREED = {
    f"{_OF_ONE} softplus softsign relu stop_gradient zeros_like ones_like shape": "x",
    _OF_TWO: "x y",
    "sum mean max min prod std var any all": f"x {_REDUCTION}",
    "cast": "x | dtype",
    "clip": "x min_value max_value",
    "reshape": "x shape",
    "expand_dims squeeze argmax argmin cumsum softmax": "x | axis",
    "concatenate stack": "x | axis",
}
_BACKEND = _AGREED | {
    "expand_dims argmax argmin softmax": "x | axis=-1",
    "concatenate": "tensors | axis=-1",
    "cumsum stack": "x | axis=0",
    "sqrt:backend_sqrt batch_flatten flatten:ravel transpose hard_sigmoid int_shape": "x",
    "pow": "x a",
    "elu": "x | alpha=1.0",
    "relu:backend_relu": "x | alpha=0.0 max_value=None threshold=0.0",
    "l2_normalize": "x | axis=None",
    "permute_dimensions:transpose": "x pattern",
    "repeat_elements:repeat": "x rep axis",
    "reverse": "x axes",
    "tile": "x n",
}
_TENSORFLOW = {
    f"{_OF_ONE} sqrt floor negative identity stop_gradient zeros_like ones_like shape": "x",
    " ".join(
        f"math.{name}" for name in f"{_OF_ONE} sqrt rsqrt floor ceil log1p expm1 erf softplus".split()
    ): "x",
    " ".join(
        f"nn.{name}"
        for name in [
            "relu",
            "relu6",
            "elu",
            "selu",
            "sigmoid",
            "tanh",
            "softplus",
            "softsign",
            "swish",
            "silu",
        ]
    ): "x",
    " ".join(f"{x} math.{x}" for x in f"{_OF_TWO} add subtract multiply divide pow".split()): "x y",
    " ".join(
        f"reduce_{x} math.reduce_{x}"
        for x in ("sum", "mean", "max", "min", "prod", "logsumexp", "any", "all")
    ): f"input_tensor {_REDUCTION}",
    "math.reduce_std math.reduce_variance": f"input_tensor {_REDUCTION}",
    "math.l2_normalize nn.l2_normalize linalg.l2_normalize": "x | axis=None epsilon=1e-12",
    "nn.softmax nn.log_softmax": "logits | axis=None",
    "nn.leaky_relu": "features | alpha=0.2",
    "nn.gelu": "features | approximate=False",
    "norm": "tensor | ord=None axis=None keepdims=False",
    "argmax math.argmax argmin math.argmin squeeze": "input | axis=None",
    "cumsum math.cumsum": "x | axis=0",
    "cast": "x | dtype",
    "clip_by_value": "t clip_value_min clip_value_max",
    "where": "condition x y",
    "matmul linalg.matmul": "a b | transpose_a=False transpose_b=False",
    "concat": "values axis",
    "stack": "values | axis=0",
    "unstack": "value | num=None axis=0",
    "split": "value num_or_size_splits | axis=0",
    "expand_dims": "input axis",
    "reshape": "tensor shape",
    "reverse": "tensor axis",
    "tile": "input multiples",
    "transpose": "a | perm=None",
    "pad": "tensor paddings | mode='CONSTANT' constant_values=0",
}
_OPS = _AGREED | {
    "sqrt rsqrt floor ceil log1p expm1 erf negative relu6 selu silu swish hard_sigmoid": "x",
    f"{_OF_TWO} add subtract multiply divide power matmul": "x1 x2",
    "clip": "x x_min x_max",
    "reshape": "x newshape",
    "where": "condition x1 x2",
    "argmax argmin logsumexp": f"x {_REDUCTION}",
    "squeeze cumsum flip": "x | axis=None",
    "softmax log_softmax": "x | axis=-1",
    "concatenate": "xs | axis=0",
    "stack": "x | axis=0",
    "split": "x indices_or_sections | axis=0",
    "transpose": "x | axes=None",
    "tile": "x repeats",
    "repeat": "x repeats | axis=None",
    "normalize": "x | axis=-1 order=2",
    "elu": "x | alpha=1.0",
    "leaky_relu": "x | negative_slope=0.2",
    "gelu": "x | approximate=True",
}
CALLEES = {
    "agreed": _callees(_AGREED),
    "backend": _callees(_BACKEND),
    "tensorflow": _callees(_TENSORFLOW),
    "ops": _callees(_OPS),
}

_DTYPES = {name: name for name in ("float32", "float64", "int32", "int64", "bool")}
VALUES: dict[str, dict[str, Any]] = {
    "tensorflow": _DTYPES | {"newaxis": None},
    "numpy": {"newaxis": None, "pi": math.pi},
    "math": {"pi": math.pi, "e": math.e},
}
GETTERS = {"epsilon": KERAS_EPSILON, "floatx": "float32"}  # of the backend module, at their defaults

# By the names under which people import them, the longest first.
_MODULES = {
    "tensorflow.keras.backend": "backend",
    "tf.keras.backend": "backend",
    "keras.backend": "backend",
    "keras.ops": "ops",
    "backend": "backend",
    "K": "backend",
    "ops": "ops",
    "tensorflow": "tensorflow",
    "tf": "tensorflow",
    "np": "numpy",
    "math": "math",
}


def locate(dotted: str, generation: int) -> tuple[str, str]:
    """The module that a name belongs to, and the rest of it. Empty if it is none of the table's."""
    for prefix, module in _MODULES.items():
        if dotted.startswith(f"{prefix}."):
            is_in_doubt = generation >= 3 and prefix in ("K", "backend")
            return "agreed" if is_in_doubt else module, dotted[len(prefix) + 1 :]
    return "", dotted
