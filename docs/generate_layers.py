"""Writes layers.md from the layer registry. Run `python docs/generate_layers.py` after changing that."""

import textwrap
from collections import defaultdict
from pathlib import Path

from fastinfer.layers.activation.functions import ACTIVATIONS
from fastinfer.layers.operations.table import OPERATIONS
from fastinfer.lowering import registry

registry.load_all()
PAGE = Path(__file__).with_name("layers.md")

TEMPLATE = """\
# Layers

What fastinfer runs and what it refuses. `python docs/generate_layers.py` writes this page from the registry.

A layer means what it meant in the version of Keras that saved the file. A class, activation or setting that
is not implemented raises `UnsupportedError` at load time, naming the layer. So does every custom class that
has no [function in its place](custom-code.md), and every layer that Keras
quantized to another type than int8.

## Supported

`InputLayer` (not ragged), and `Sequential` and functional models at any depth of nesting. Then:

{supported}

## Refused

{refused}

## Activations

{activations}

`hard_sigmoid` has the slope 0.2 in files of Keras 1 and 2, and 1/6 in those of Keras 3. Before Keras 3.16,
`sparsemax` did not sum to 1, and files of those versions keep that. A supported layer can serve as an
activation too.

## Operations

A function that was called on a model's tensors, such as `x + y`, `keras.ops.mean(x)` or `tf.reshape(x, s)`,
is saved as a node of its own. Each name here also stands for its other spellings: `sum` is `keras.ops.sum`,
`tf.reduce_sum` and TensorFlow's kernel `Sum`.

{operations}

- Shapes, slice bounds and paddings may be integer arithmetic on `tf.shape`, but may not depend on the values
  in a tensor.
- An index out of range in `take`, `gather` or `take_along_axis` raises `InputError`.
- `squeeze` without an axis removes only the axes whose size is fixed at 1, so never the batch axis.
- Keras 2 saves `tf.einsum`, `==` and `!=` without their operands, so such a file raises `ModelFileError`.
- Operations that feed only `add_loss` or `add_metric` are left out, whichever they are.

## Dtypes

| In Keras | Computed in | Returned as |
|---|---|---|
| float32, float64, integers, bool | the same | the same |
| float16, mixed_float16 | float32, so it agrees with Keras to half precision | float16 |
| bfloat16, mixed_bfloat16 | float32, likewise | float32, since NumPy has no bfloat16 |
| string | Python, before the native call | not as an output |

In Keras 3, a layer whose own `dtype` is of integers casts floats to it. If it has weights or scales its
input, it is refused.

Lookup layers need a .keras file if their vocabulary was adapted, or if their mode is `tf_idf`.

## Layers saved with `training=True`

Dropout and noise layers stay random, and `load(seed=...)` makes them repeatable. Any other layer whose result
the flag would change is refused. In files of Keras 3.0 to 3.15 the flag has no effect, because `predict`
overrides it in those versions.
"""


def names(items):
    return ", ".join(f"`{name}`" for name in sorted(items))


def paragraph(items):
    return textwrap.fill(names(items), 110)


def table(heading, remarks):
    """One row for all classes that share a remark."""
    classes = defaultdict(list)
    for name, remark in remarks.items():
        classes[remark].append(name)
    rows = sorted(
        (bool(remark), f"| {names(group)} | {remark or 'none'} |") for remark, group in classes.items()
    )
    return "\n".join([f"| Classes | {heading} |", "|---|---|", *(row for _, row in rows)])


def page():
    return TEMPLATE.format(
        supported=table(
            "Limits and remarks",
            {name: x.note for name, x in registry.LAYERS.items() if name != registry.REPLACED},
        ),
        refused=table("Why", registry.REFUSED),
        activations=paragraph(ACTIVATIONS),
        operations=paragraph({operation.name for operation in OPERATIONS.values()}),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
