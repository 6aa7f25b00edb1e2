"""Writes layers.md from the layer registry. Run `python docs/generate_layers.py` after changing that."""

import textwrap
from collections import defaultdict
from pathlib import Path

from fastinfer.layers.activation.functions import ACTIVATIONS
from fastinfer.layers.operations.matrices import LARGEST_MATRIX
from fastinfer.layers.operations.table import OPERATIONS, REFUSED
from fastinfer.lowering import registry

registry.load_all()
PAGE = Path(__file__).with_name("layers.md")

TEMPLATE = """\
# Layers

This page lists what fastinfer runs and what it refuses. `python docs/generate_layers.py` writes it.

A layer means what it meant in the version of Keras that saved the file. A class, activation or setting that
is not implemented raises `UnsupportedError` at load time, naming the layer. So does every custom class that
you have not [passed or replaced](custom-code.md), and every layer that Keras
quantized to another type than int8.

## Supported

`Sequential` and functional models run at any depth of nesting, with any `InputLayer` that is not ragged.
They may hold these layers:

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

These exist only in TensorFlow, or mean something else there than the name above:

{tensorflow_operations}

### Limits of operations

A size is *open* if the model leaves it as `None`, and *fixed* otherwise.

- Shapes, slice bounds and paddings may be integer arithmetic on `tf.shape`, but may not depend on the values
  in a tensor. An open size may also be multiplied by a number that a float holds exactly, such as 0.5 or 1.5,
  but not 0.7.
- `preserve_aspect_ratio` and `resize_with_pad` need an image of a fixed size.
- An index out of range in `take`, `gather` or `take_along_axis` raises `InputError`.
- `squeeze` without an axis removes only the axes whose size is fixed at 1, so never the batch axis.
- Determinants, inverses, `solve` and `cholesky` take matrices of a fixed size up to {largest_matrix}.
  A singular matrix raises `InputError` in `inv` and `solve`.
- Complex tensors can pass from one operation to the next, but cannot be inputs or outputs of the model.
- Over an open length, a Fourier transform, `cumprod` or `cumulative_logsumexp` takes memory for the square of
  that length.
- Segment and scatter operations take memory for the number of slots times the number of items. Segment
  operations need `num_segments`, or constant ids.
- Keras 2 saves `tf.einsum`, `tf.meshgrid`, `==` and `!=` without their operands, so such a file raises
  `ModelFileError`.
- Operations that feed only `add_loss` or `add_metric` are left out, whichever they are.

### Edge cases

- A saved `quantile` ignores its `method` and interpolates linearly, as it does in Keras up to 3.16.
- `saturate_cast` to int32 saturates at the upper end too, where Keras 3 overflows to a negative number.
- With NaN or infinity in their input, `sort`, `top_k`, `softmax`, `sparsemax`, `i0`, `rfft` and the solvers
  may give [other values than TensorFlow](api.md#nan-and-infinity).

### Refused operations

{refused_operations}

## Dtypes

| In Keras | Computed in | Returned as |
|---|---|---|
| float32, float64, integers, bool | the same | the same |
| float16, mixed_float16 | float32, so it agrees with Keras to half precision | float16 |
| bfloat16, mixed_bfloat16 | float32, likewise | float32, since NumPy has no bfloat16 |
| string | Python, before the native call | not as an output |

In Keras 3, a layer whose own `dtype` is of integers casts floats to it. If it has weights or scales its
input, it is refused.

## Lookup layers

A lookup layer needs a .keras file if its vocabulary was adapted, since no other format holds that. Such a
vocabulary is compared as UTF-8, and none of its tokens may hold a line break.

The results of a layer with `sparse=True` come back dense.

## Layers saved with `training=True`

Such a layer runs [as in training](derivatives.md#monte-carlo-dropout) in `predict` too. In files of
Keras 3.0 to 3.15 the flag has no effect, because `predict` overrides it in those versions.
"""


def names(items):
    return ", ".join(f"`{name}`" for name in sorted(items))


def paragraph(items):
    return textwrap.fill(names(items), 110)


def table(kind, heading, remarks):
    """A table with one row for all names that share a remark."""
    classes = defaultdict(list)
    for name, remark in remarks.items():
        classes[remark].append(name)
    rows = sorted(
        (bool(remark), f"| {names(group)} | {remark or 'none'} |") for remark, group in classes.items()
    )
    return "\n".join([f"| {kind} | {heading} |", "|---|---|", *(row for _, row in rows)])


def by_module(operations):
    """A table with one row for each of TensorFlow's modules."""
    modules = defaultdict(list)
    for path in operations:
        module, _, name = path.rpartition(".")
        modules[module if module.startswith("tf") else f"tf.{module}"].append(name)
    rows = (f"| `{module}` | {names(group)} |" for module, group in sorted(modules.items()))
    return "\n".join(["| Module | Operations |", "|---|---|", *rows])


def page():
    operations = {operation.name for operation in OPERATIONS.values()}
    return TEMPLATE.format(
        supported=table(
            "Classes",
            "Limits and remarks",
            {
                name: x.note
                for name, x in registry.LAYERS.items()
                if name not in (registry.REPLACED, registry.TRACED)
            },
        ),
        refused=table("Classes", "Why", registry.REFUSED),
        activations=paragraph(ACTIVATIONS),
        operations=paragraph(name for name in operations if "." not in name),
        tensorflow_operations=by_module(name for name in operations if "." in name),
        refused_operations=table("Operations", "Why", dict(REFUSED.values())),
        largest_matrix=LARGEST_MATRIX,
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
