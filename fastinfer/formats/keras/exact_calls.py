"""The arguments of a traced layer as its code gets them, for a config that is made from a live model.

Keras's JSON makes lists of tuples and of arrays, strings of integer keys, and a tensor of a list of one.
Its own layers do not mind, but a user's code may.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastinfer.formats.architecture import Call, Source
from fastinfer.formats.json_values import malformed
from fastinfer.util.nest import flatten

KEY = "exact_calls"  # in a layer's entry: for each of its `inbound_nodes`, the arguments or None
_DTYPES = {np.dtype(code).name for code in "?bBhHiIqQefd"}


def exact_calls(model: Any, layer: Any) -> list[Any]:
    """Of a layer of a functional model."""
    own = {id(node) for nodes in model._nodes_by_depth.values() for node in nodes}
    return [_described(layer, node, own) for node in layer._inbound_nodes if id(node) in own]


def _described(layer: Any, node: Any, own: set[int]) -> Any:
    if hasattr(node, "arguments"):
        args, kwargs = node.arguments.args, node.arguments.kwargs
    else:  # by name where there is one, as in Keras 2's config, which drops the others
        first, rest, kwargs = layer._call_spec.split_out_first_arg(node.call_args, node.call_kwargs)
        names = layer._call_spec.arg_names[1:] if len(rest) < len(layer._call_spec.arg_names) else []
        args, kwargs = (first, *rest[len(names) :]), dict(zip(names, rest, strict=False)) | kwargs

    def described(x: Any) -> list[Any]:
        if history := getattr(x, "_keras_history", None):
            maker, number, index = history  # a config counts only the calls within its model
            return [
                "source",
                maker.name,
                sum(id(each) in own for each in maker._inbound_nodes[:number]),
                index,
            ]
        if isinstance(x, Mapping) and all(isinstance(key, str | int) for key in x):
            kind = "ordered" if isinstance(x, OrderedDict) else "dict"
            return [kind, *([key, described(item)] for key, item in x.items())]
        if isinstance(x, list | tuple) and not hasattr(x, "_fields"):
            return ["list" if isinstance(x, list) else "tuple", *map(described, x)]
        if x is None or isinstance(x, str | int | float):
            return ["value", x]
        array = np.asarray(x)
        if array.dtype.kind not in "fiub":
            raise TypeError
        if isinstance(x, np.generic):
            return ["value", x.item()]
        # TensorFlow gives an array of NumPy's the dtype of the tensor that it meets.
        is_wide = isinstance(x, np.ndarray) and x.dtype == "float64" and layer.compute_dtype != "float64"
        return ["array", "float32" if is_wide else array.dtype.name, [*array.shape], array.ravel().tolist()]

    try:
        return described((tuple(args), dict(kwargs)))
    except (TypeError, ValueError):  # such as a slice, which the config itself can hold
        return None


def make_exact(call: Call, description: Any, calls: Mapping[str, Sequence[Call]], read: list[Call]) -> None:
    """Replaces a call's arguments, and adds the calls that make them to `read`, which has the config's."""
    wired = len(read)

    def restored(item: Any) -> Any:
        match item:
            case ["source", str(name), int(number), int(index)] if min(number, index) >= 0:
                read.append(calls[name][number])
                return Source(read[-1], index)
            case ["dict" | "ordered" as kind, *pairs]:
                return (dict if kind == "dict" else OrderedDict)((key, restored(x)) for key, x in pairs)
            case ["list" | "tuple" as kind, *items]:
                return (list if kind == "list" else tuple)(map(restored, items))
            case ["array", str(dtype), list(shape), list(values)] if dtype in _DTYPES:
                return np.array(values, dtype).reshape(shape)
            case ["value", None | str() | int() | float() as value]:
                return value
        raise ValueError

    try:
        args, kwargs = restored(description)
        call.args, call.kwargs = tuple(args), dict(kwargs)
        flatten((args, kwargs))  # the keys of a dict must have an order
        if not set(read[:wired]) <= set(read[wired:]):
            raise ValueError
    except (LookupError, OverflowError, TypeError, ValueError):
        raise malformed(f"the arguments of {call.layer} make no sense") from None
