"""How to draw each family of layers with random options. `g` is a `random_graphs.Builder`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastinfer.layers.activation.functions import ACTIVATIONS

ANY, SPATIAL = (2, 3, 4, 5), (3, 4, 5)
# Rounding can push a value across the jump of hard_shrink, and glu's result is not as wide as declared.
SMOOTH_ACTIVATIONS = sorted(set(ACTIVATIONS) - {"hard_shrink", "glu"})


@dataclass(frozen=True)
class Recipe:
    function: Callable
    class_names: tuple  # "{}" stands for "1D", "2D" or "3D", whichever fits the input
    ranks: tuple
    weight: int  # how often it is drawn
    reads_mask: bool

    def weight_for(self, x):
        has_mask = getattr(x.samples[0], "_keras_mask", None) is not None
        return (x.rank in self.ranks) * self.weight * (4 if self.reads_mask and has_mask else 1)


RECIPES = []


def recipe(*class_names, ranks=ANY, weight=1, reads_mask=False):
    return lambda function: RECIPES.append(Recipe(function, class_names, ranks, weight, reads_mask))


def width(g):
    return g.pick(1, 2, 3, 4, 7, 8, 16, 17, 33)


def activation(g):
    if g.chance(8):  # a file of Keras 2 keeps only the name, so there it must be one that means the same
        import tensorflow as tf

        others = [g.keras.ops.gelu, g.keras.ops.sin, tf.keras.backend.hard_sigmoid] if g.is_keras_3 else []
        return g.pick(tf.nn.relu6, tf.nn.leaky_relu, tf.nn.gelu, *others)
    return g.pick(*SMOOTH_ACTIVATIONS) if g.chance(3) else g.pick("linear", "relu", "tanh")


def each_axis(g, x, *choices):
    return tuple(g.pick(*choices) for _ in range(x.rank - 2))


def data_format(g):
    """On a CPU, Keras 2 runs few layers with the channels first."""
    return {"data_format": "channels_first"} if g.is_keras_3 and g.chance(5) else {}


def inner_axis(g, x):
    return g.pick(-1, -1, *range(1, x.rank))


@recipe("Dense", weight=3)
def _(g, x, name):
    g.apply(name, x, width(g), activation(g), use_bias=not g.chance(4))


@recipe("Dense")
def _(g, x, name):
    """One layer in the other float dtype, which Keras 3 may take from a map."""
    dtype, own_name = "float64" if g.dtype == "float32" else "float32", f"other_{g.random.getrandbits(32)}"
    if g.is_keras_3 and g.chance():
        policies = g.keras.dtype_policies
        dtype = policies.DTypePolicyMap(g.dtype, {f".*{own_name}": policies.get(dtype)})
    g.apply(name, g.apply(name, x, width(g), "tanh", dtype=dtype, name=own_name), width(g))


@recipe("Rescaling", ranks=(4,))
def _(g, x, name):
    """A scale for each channel. A file shows which axis that is only if the two candidates differ in size."""
    channels = x.shape[1 if g.keras.backend.image_data_format() == "channels_first" else -1]
    if channels and x.shape[1] != x.shape[-1]:
        g.apply(name, x, np.linspace(0.5, 2, channels).tolist())


@recipe("GRU", "GlobalAveragePooling1D", "Bidirectional", ranks=(3,), weight=2, reads_mask=True)
def _(g, x, name):
    """A mask by hand, or None. It comes from an input, since rounding could flip a computed value's sign."""
    mask = None
    for source in g.inputs if not g.depth and g.chance() else ():
        if source.rank == 3 and [shape[:2] for shape in source.sizes] == [shape[:2] for shape in x.sizes]:
            [mask] = g.call(
                operator.gt, g.call(operator.getitem, source, (slice(None), slice(None), 0))[0], -1.0
            )
    recurrent = {"units": width(g), "return_sequences": g.chance()}
    options = {"GRU": recurrent, "Bidirectional": {"layer": g.layer("LSTM", **recurrent)}}
    g.call(g.layer(name, **options.get(name, {})), x, mask=mask)


@recipe("EinsumDense", ranks=(3,))
def _(g, x, name):
    equation, shape = g.pick(
        ("abc,cd->abd", (None, 5)), ("abc,cde->abde", (None, 2, 3)), ("...c,cd->...d", 4)
    )
    g.apply(name, x, equation, shape, activation(g), g.pick(None, "d"))


@recipe("Activation")
def _(g, x, name):
    g.apply(name, x, g.pick(*SMOOTH_ACTIVATIONS))


@recipe("ReLU", "LeakyReLU", "ELU", "PReLU", "Softmax")
def _(g, x, name):
    options = {
        "ReLU": {"max_value": g.pick(None, 0.5), "negative_slope": g.pick(0, 0.1)},
        "PReLU": {"shared_axes": [axis for axis in range(1, x.rank - 1) if not x.shape[axis] or g.chance()]},
        "Softmax": {"axis": inner_axis(g, x)},
    }
    g.apply(name, x, **options.get(name, {}))


@recipe("BatchNormalization", "BatchNormalization", "LayerNormalization", weight=3)
def _(g, x, name):
    g.apply(name, x, axis=inner_axis(g, x), center=not g.chance(4), scale=not g.chance(4))


@recipe("GroupNormalization", "RMSNormalization", "UnitNormalization", "Normalization", "Rescaling")
def _(g, x, name):
    ramp = np.linspace(0.5, 2, x.shape[-1] or 1).tolist()
    options = {
        "GroupNormalization": {"groups": g.pick(1, 2, -1)},
        "Normalization": {"mean": ramp, "variance": ramp, "invert": g.chance()},
        "Rescaling": {"scale": 0.7, "offset": g.pick(0.0, -1.0)},
    }
    g.apply(name, x, **options.get(name, {}))


@recipe("Dropout", "SpatialDropout{}", "GaussianNoise", "GaussianDropout", "ActivityRegularization")
def _(g, x, name):
    g.apply(name, x, 0.3)


@recipe("Add", "Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum", weight=3, reads_mask=True)
def _(g, x, name):
    other = g.like(x)
    if other is x or g.chance(3):  # a residual branch, or a gate that broadcasts
        other = g.apply("Dense", x, g.pick(x.shape[-1], x.shape[-1], 1) or 1, activation(g))
    g.call(g.layer(name), [x, other, g.like(x)] if name != "Subtract" and g.chance(4) else [other, x])


@recipe("Concatenate", weight=2, reads_mask=True)
def _(g, x, name):
    axis = inner_axis(g, x)
    g.call(g.layer(name, axis), [x, g.like(x, slice(-1) if axis == -1 else slice(None))])


@recipe("Dot", ranks=(2, 3))
def _(g, x, name):
    g.call(g.layer(name, inner_axis(g, x), normalize=g.chance()), [x, g.like(x)])


@recipe("Flatten", "Reshape", "Permute", weight=2)
def _(g, x, name):
    if name == "Flatten":
        g.apply(name, x, **data_format(g))
    elif name == "Reshape":
        last = x.shape[-1] or 1
        g.apply(name, x, g.pick((-1, last), (-1, 2), (2, -1, 1), (-1, 1, last)))
    else:
        g.apply(name, x, g.pick((*range(2, x.rank), 1), tuple(range(x.rank - 1, 0, -1))))


@recipe("RepeatVector", ranks=(2,))
def _(g, x, name):
    g.apply(name, x, g.pick(1, 3))


@recipe("Conv{}", "Conv{}", "Conv{}Transpose", "DepthwiseConv{}", "SeparableConv{}", ranks=SPATIAL, weight=6)
def _(g, x, name):
    options = {"kernel_size": each_axis(g, x, 1, 2, 3, 3, 5), "padding": g.pick("same", "valid")}
    if "Transpose" not in name and g.chance(4):
        options["dilation_rate"] = each_axis(g, x, 2, 1, 3)
    elif g.chance():
        options["strides"] = each_axis(g, x, 2, 1, 3) if name.startswith("Conv") else g.pick(2, 3)
    if not name.startswith("Conv"):
        options["depth_multiplier"] = g.pick(1, 1, 2, 3)
    if not name.startswith("Depthwise"):
        options["filters"] = width(g)
    if name == "Conv1D" and g.chance(4):
        options["padding"] = "causal"
    if name in ("Conv1D", "Conv2D") and (x.shape[-1] or 1) % 2 == 0 and g.chance(4):
        options |= {"groups": 2, "filters": 2 * width(g)}
    g.apply(name, x, activation=activation(g), use_bias=not g.chance(4), **options, **data_format(g))


@recipe("LocallyConnected{}", ranks=(3, 4))
def _(g, x, name):
    g.apply(name, x, 2, each_axis(g, x, 1, 2, 3), g.pick(1, 2), implementation=g.pick(1, 2))


@recipe("MaxPooling{}", "AveragePooling{}", ranks=SPATIAL, weight=2)
def _(g, x, name):
    g.apply(name, x, each_axis(g, x, 2, 3, 1), g.pick(None, 1, 2), g.pick("same", "valid"), **data_format(g))


@recipe("GlobalAveragePooling{}", "GlobalMaxPooling{}", ranks=SPATIAL, reads_mask=True)
def _(g, x, name):
    g.apply(name, x, keepdims=g.chance(), **data_format(g))


@recipe("AdaptiveAveragePooling{}", "AdaptiveMaxPooling{}", ranks=SPATIAL)
def _(g, x, name):
    g.apply(name, x, each_axis(g, x, 2, 3))


@recipe("ZeroPadding{}", "Cropping{}", "UpSampling{}", ranks=SPATIAL, weight=2)
def _(g, x, name):
    setting = each_axis(g, x, 2, 1, 3) if "UpSampling" in name else each_axis(g, x, (1, 0), (0, 2), (1, 1))
    g.apply(name, x, setting[0] if x.rank == 3 else setting)


@recipe("Resizing", "Resizing", "CenterCrop", "RandomCrop", "RandomFlip", ranks=(4,))
def _(g, x, name):
    method = g.pick("bilinear", "nearest", "bicubic", "lanczos3")
    options = {"interpolation": method, "crop_to_aspect_ratio": g.chance(3)} if name == "Resizing" else {}
    g.apply(name, x, *(() if name == "RandomFlip" else each_axis(g, x, 2, 5, 8)), **options)


@recipe("STFTSpectrogram", ranks=(3,))
def _(g, x, name):
    g.apply(name, x, g.pick("psd", "stft"), 4, padding="same", expand_dims=g.chance())


def sequence_options(g):
    return {"return_sequences": not g.chance(3), "return_state": g.chance(5), "go_backwards": g.chance(4)}


@recipe("SimpleRNN", "LSTM", "GRU", "Bidirectional", "RNN", ranks=(3,), weight=5, reads_mask=True)
def _(g, x, name):
    kind = g.pick("SimpleRNN", "LSTM", "GRU") if name in ("Bidirectional", "RNN") else name
    units, options = width(g), {"use_bias": not g.chance(4), "activation": g.pick("tanh", "tanh", "softsign")}
    if kind != "SimpleRNN":
        options["recurrent_activation"] = g.pick("sigmoid", "sigmoid", "hard_sigmoid")
    if kind == "GRU":
        options["reset_after"] = g.chance()
    if name == "RNN":
        cells = [g.layer(f"{kind}Cell", units, **options) for _ in range(g.pick(1, 2))]
        g.apply(name, x, cells if len(cells) > 1 else cells[0], **sequence_options(g))
        return
    layer = g.layer(kind, units, **options, **sequence_options(g))
    if name == "Bidirectional":
        g.apply(name, x, layer, g.pick("concat", "sum", "mul", "ave", None))
    elif g.chance(4):
        state = g.apply("Dense", g.apply("GlobalMaxPooling1D", x), units, "tanh")
        g.call(layer, x, initial_state=[state] * (2 if kind == "LSTM" else 1))
    else:
        g.call(layer, x)


@recipe("ConvLSTM1D", "ConvLSTM2D", ranks=(4, 5))
def _(g, x, name):
    options = {"strides": g.pick(1, 2), "padding": g.pick("same", "valid"), **sequence_options(g)}
    g.apply(f"ConvLSTM{x.rank - 3}D", x, g.pick(1, 3), g.pick(1, 2, 3), **options)


@recipe("TimeDistributed", ranks=SPATIAL, reads_mask=True)
def _(g, x, name):
    if g.depth < 2 and g.chance():
        inner = g.submodel(x.shape[2:], [sample[:, 0] for sample in x.samples])
    else:
        inner = g.layer("Dense", width(g), activation(g))
    g.apply(name, x, inner)


@recipe(
    "MultiHeadAttention", "MultiHeadAttention", "GroupQueryAttention", ranks=(3,), weight=2, reads_mask=True
)
def _(g, x, name):
    if name == "MultiHeadAttention":
        options = {"value_dim": g.pick(None, 5), "output_shape": g.pick(None, (4,))}
        layer = g.layer(name, g.pick(1, 2, 3), width(g), use_bias=not g.chance(4), **options)
    else:
        layer = g.layer(name, width(g), 4, g.pick(1, 2, 4))
    g.call(layer, x, g.like(x, slice(1)) if g.chance() else x, use_causal_mask=g.chance(3))


@recipe("Attention", "AdditiveAttention", ranks=(3,), reads_mask=True)
def _(g, x, name):
    g.call(g.layer(name, use_scale=g.chance()), [x, g.like(x)], use_causal_mask=g.chance(3))


@recipe("SpectralNormalization", "Pipeline")
def _(g, x, name):
    dense = g.layer("Dense", width(g), activation(g))
    g.apply(name, x, [g.layer("Rescaling", 0.5), dense] if name == "Pipeline" else dense)


@recipe("Discretization", "CategoryEncoding", "IntegerLookup", "Hashing", ranks=(2,))
def _(g, x, name):
    """Only of inputs, since rounding could move a computed value into the next bin."""
    x = g.pick(*(each for each in g.inputs if each.rank == 2 and not g.depth))
    bins = g.apply("Discretization", x, [-0.5, 0.1, 0.8])
    if name == "CategoryEncoding":
        g.apply(name, bins, 4, g.pick("multi_hot", "count"))
    elif name == "Hashing":
        g.apply("Embedding", g.apply(name, bins, 3), 3, width(g))
    else:
        ids = g.apply(name, bins, vocabulary=[3, 1]) if name == "IntegerLookup" else bins
        g.apply("Embedding", ids, 4, width(g), mask_zero=g.chance())


@recipe("keras.ops", "TFOpLambda", weight=5)
def _(g, x, name):
    """Operation nodes: `keras.ops` in Keras 3, and TensorFlow's own functions in Keras 2."""
    import tensorflow as tf

    def named(in_keras_3, in_tensorflow=None):
        return getattr(g.keras.ops, in_keras_3) if g.is_keras_3 else getattr(tf, in_tensorflow or in_keras_3)

    axis, other = inner_axis(g, x), g.like(x)
    part = g.pick(slice(1, None), slice(None, -1), slice(None, None, 2), slice(None, None, -1), 0, -1, None)
    reduction = g.pick("sum", "mean", "max", "min")
    widths = [[0, 0], *(g.pick([0, 0], [1, 2]) for _ in range(x.rank - 1))]
    function, args, options = g.pick(
        (g.pick(operator.add, operator.sub, operator.mul), (x, g.pick(other, 0.75)), {}),
        (named(g.pick("abs", "square", "sin", "tanh", "negative")), (x,), {}),
        (named(g.pick("maximum", "minimum")), (x, other), {}),
        (named(reduction, f"reduce_{reduction}"), (x,), {"axis": axis, "keepdims": g.chance()}),
        (operator.getitem, (x, (slice(None), part)), {}),
        (operator.getitem, (x, (*[slice(None)] * (x.rank - 1), part)), {}),
        (named("concatenate", "concat"), ([x, other],), {"axis": axis}),
        (named("stack"), ([x, other],), {"axis": axis}),
        (named("split"), (x, 2), {"axis": axis}),
        (named("transpose"), (x, [0, *range(x.rank - 1, 0, -1)]), {}),
        (named("pad"), (x, widths), {}),
        (named("cumsum"), (x,), {"axis": axis}),
    )
    g.call(function, *args, **options)


@recipe("keras.ops", "TFOpLambda", ranks=SPATIAL)
def _(g, x, name):
    transposed = g.apply("Permute", g.like(x), (*range(1, x.rank - 2), x.rank - 1, x.rank - 2))
    g.call(operator.matmul, x, transposed)
