"""From the names of TensorFlow's functions and kernels to entries of the table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from fastinfer.layers.operations import table
from fastinfer.lowering.call import LayerCall

# In these modules, a function means what its bare name does, unless it has an entry of its own.
_PLAIN_MODULES = re.compile(r"^(__operators__|bitwise|debugging|dtypes|linalg|math|nn)\.")


def function_name(path: str) -> str:
    """The table's name for `tf.<path>`, as in `function_name("compat.v1.image.resize_area")`."""
    if path.startswith("raw_ops."):
        return kernel_name(path.removeprefix("raw_ops."))
    current = path.removeprefix("compat.v1.")
    bare = _PLAIN_MODULES.sub("", current)
    own = (f"tf.{path}", f"tf.{current}", f"tf.{bare}")
    return next(filter(table.is_listed, own), bare)


def kernel_name(kernel: str) -> str:
    """The table's name for a kernel, such as `Conv2D`."""
    return next(filter(table.is_listed, (f"raw_ops.{kernel}", f"tf.{kernel}")), kernel)


def objection(shown: str, name: str) -> str | None:
    """Why the table has nothing to run under `name`, which the file spells as `shown`."""
    if table.find(name):
        return None
    reason = table.why_not(name)
    return f"the operation {shown} is not implemented" + (f": {reason}" if reason else "")


def apply_kernel(call: LayerCall, kernel: str, inputs: Sequence[Any], attributes: dict[str, Any]) -> Any:
    """Lower one node of a TensorFlow graph. Attributes that are left out have TensorFlow's defaults."""
    found = table.find(name := kernel_name(kernel))
    if found is None:
        raise call.unsupported(str(objection(kernel, name)))
    # Attributes with a capital mostly repeat the operands' dtypes and number. Those with "_" are hints.
    keywords = {
        key: value for key, value in attributes.items() if key[0].islower() or key in ("DstT", "Truncate")
    }
    operands = list(inputs)
    match kernel:  # a few kernels take their operands in another order than their function does
        case "AddN" | "Pack":
            operands = [operands]
        case "Concat":
            operands = [operands[1:], operands[0]]
        case "ConcatV2":
            operands = [operands[:-1], operands[-1]]
        case "Einsum":
            operands = [keywords.pop("equation"), *operands]
        case "IdentityN" | "ShapeN":
            operands = [operands]
        case "ImageProjectiveTransformV2" | "ImageProjectiveTransformV3":
            keywords.pop("dtype", None)  # that of the images
        case "PadV2":
            keywords["constant_values"] = operands.pop()
        case "Split":
            operands = [operands[1], keywords.pop("num_split"), operands[0]]
    return found.apply(call, operands, keywords)
