"""From a dotted name to the functions and constants that it may stand for. A name is only ever a key."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fastinfer.formats import Writer
from fastinfer.graph.tensor import DTYPES
from fastinfer.layers.code import signatures
from fastinfer.layers.operations.spellings import function_name

REQUIRED: Any = object()


@dataclass(frozen=True)
class Callee:
    module: str  # a key of `CALLEES`
    operation: str
    parameters: dict[str, Any]  # with their defaults. A last one that starts with "*" takes the rest


def _callees(module: str, rows: dict[str, str], operation_of: Callable[[str], str]) -> dict[str, Callee]:
    table = {}
    for names, signature in rows.items():
        words = [word.partition("=") for word in signature.split()]
        parameters = {name: ast.literal_eval(default) if default else REQUIRED for name, _, default in words}
        for name, _, operation in (each.partition(":") for each in names.split()):
            table[name] = Callee(module, operation or operation_of(name), parameters)
    return table


def _last(name: str) -> str:
    return name.rpartition(".")[2]


_TENSORFLOW = _callees("tensorflow", signatures.TENSORFLOW, function_name)
CALLEES = {
    "tensorflow": _TENSORFLOW,
    "tensorflow_1": {
        **{name: x for name, x in _TENSORFLOW.items() if name not in signatures.ONLY_IN_TENSORFLOW_2},
        **_callees("tensorflow_1", signatures.TENSORFLOW_1, lambda name: function_name(f"compat.v1.{name}")),
    },
    "backend": _callees("backend", signatures.BACKEND, _last),
    "agreed": {
        **_callees("agreed", signatures.AGREED, _last),
        **_callees("backend", signatures.ONLY_IN_BACKEND, _last),
    },
    "ops": _callees("ops", signatures.OPS, _last),
    "activations": _callees("activations", signatures.ACTIVATIONS, _last),
    "applications": _callees("applications", signatures.APPLICATIONS, _last),
}

_METHODS = ("bilinear", "nearest", "bicubic", "area", "lanczos3", "lanczos5", "gaussian", "mitchellcubic")
_DTYPES = {name: name for name in (*DTYPES, "float16", "bfloat16", "complex64", "complex128")}
_OF_TENSORFLOW = {
    **_DTYPES,
    **{f"dtypes.{name}": name for name in _DTYPES},
    **{f"image.ResizeMethod.{x.upper().replace('NEAREST', 'NEAREST_NEIGHBOR')}": x for x in _METHODS},
    "signal.hann_window": "hann",
    "signal.hamming_window": "hamming",
    "newaxis": None,
}
_NUMBERS = {"pi": math.pi, "e": math.e, "inf": math.inf}
VALUES: dict[str, dict[str, Any]] = {
    "tensorflow": _OF_TENSORFLOW,
    "tensorflow_1": _OF_TENSORFLOW,
    "numpy": {**_NUMBERS, **{name: name for name in DTYPES}, "newaxis": None},
    "math": _NUMBERS,
}

# A popular package is called efficientnet too, and it preprocesses otherwise.
_APPLICATIONS = {name.partition(".")[0] for name in CALLEES["applications"]} - {"efficientnet"}
# What a global name is taken to stand for, since a file does not say.
_USUAL_NAMES = {
    **{name: name for name in ("tensorflow", "keras", "tf_keras", "keras_applications", "numpy", "math")},
    "tf": "tensorflow",
    "np": "numpy",
    "ops": "keras.ops",
    "activations": "keras.activations",
    "applications": "keras.applications",
    **{name: f"keras.applications.{name}" for name in _APPLICATIONS},
}
_KERAS = r"(?:tensorflow(?:\.compat\.v[12]|\.python)?\.keras|tf_keras|keras)(?:\.src)?"
_MODULES = {
    "backend": rf"{_KERAS}(?:\._?legacy)?\.backend(?:\.tensorflow_backend)?",
    "ops": r"(?:tensorflow\.)?keras(?:\.src)?\.ops(?:\.(?:core|linalg|math|nn|numpy))?",
    "activations": rf"{_KERAS}\.activations(?:\.activations)?",
    "applications": rf"{_KERAS}\.applications|keras_applications",
    "keras": _KERAS,
    "tensorflow_1": r"tensorflow\.compat\.v1",
    "tensorflow": r"tensorflow(?:\.compat\.v2)?",
    "numpy": "numpy",
    "math": "math",
    "builtins": "builtins",
}
# The files in which TensorFlow defines its functions, and the public modules that they are in.
_DEFINED_IN = {
    "math_ops gen_math_ops": "math.",
    "nn_ops gen_nn_ops nn_impl": "nn.",
    "array_ops gen_array_ops": "",
    "image_ops_impl gen_image_ops": "image.",
}
_PUBLIC_NAMES = {"neg": "negative"}


def imported_as(dotted: str, generation: int) -> str:
    """The full name that a global one usually has. `K` stays as it is where it is in doubt."""
    first, dot, rest = dotted.partition(".")
    if first in ("K", "backend"):
        return f"{'K' if generation >= 3 else 'keras.backend'}{dot}{rest}"
    if first == "ops" and generation < 3:  # TensorFlow has a module of that name too
        return dotted
    return f"{_USUAL_NAMES[first]}{dot}{rest}" if first in _USUAL_NAMES else f"builtins.{dotted}"


def locate(dotted: str) -> tuple[str, str]:
    """The module that a full name belongs to, and the rest of it. The module is empty if it is unknown."""
    if dotted.startswith("K."):
        return "agreed", dotted[2:]
    for module, pattern in _MODULES.items():
        if found := re.fullmatch(rf"(?:{pattern})(?:\.(.*))?", dotted):
            return module, found[1] or ""
    return "", dotted


def callees_of(dotted: str, writer: Writer | None = None) -> list[list[Callee]]:
    """What a name may mean, in order of preference. Those in one inner list are equally likely."""
    module, name = locate(dotted)
    groups = [[module]]
    if module == "tensorflow" and not dotted.startswith("tensorflow.compat.v2."):
        # What only the other generation accepts shows that its `compat` module was imported.
        groups = _generations_of_tensorflow(writer) if writer else [["tensorflow"], ["tensorflow_1"]]
    found = [[CALLEES[each][name] for each in group if name in CALLEES.get(each, ())] for group in groups]
    return [group for group in found if group]


def _generations_of_tensorflow(writer: Writer) -> list[list[str]]:
    if writer.surely_runs_on_tensorflow_1:
        return [["tensorflow_1"], ["tensorflow"]]
    if writer.standalone or not writer.surely_runs_on_tensorflow_2:
        return [["tensorflow_1", "tensorflow"]]
    return [["tensorflow"], ["tensorflow_1"]]


def defined_as(module: str, name: str) -> str | None:
    """The full public name of a listed function, from its `__module__` and `__name__`."""
    dotted = f"{module}.{name}"
    if module.startswith("tensorflow.python.ops."):
        file = module.removeprefix("tensorflow.python.ops.")
        prefix = next((x for files, x in _DEFINED_IN.items() if file in files.split()), None)
        public = f"{prefix}{_PUBLIC_NAMES.get(name, name.removesuffix('_v2'))}"
        # Where a function has changed, the plain name is that of the old one.
        is_old = not name.endswith("_v2") and public != "nn.gelu"
        # A kernel's wrapper may have other parameters than the public function of its name.
        if file.startswith("gen_") and len(getattr(_TENSORFLOW.get(public), "parameters", ())) != 1:
            return None
        dotted = f"tensorflow.compat.{'v1' if is_old else 'v2'}.{public}"
    return dotted if not dotted.startswith("K.") and callees_of(dotted) else None
