"""Draws a random Keras model step by step, from the recipes of `random_layers`.

Every step is also run on sample inputs. One that Keras itself rejects, or that gives numbers too wild to
compare, is left out, so a recipe need not know every rule of its layer.
"""

from collections import OrderedDict
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from random import Random

import numpy as np
from hypothesis import note
from random_layers import RECIPES
from reference import randomize

from fastinfer.util.nest import flatten, map_structure

SIZES = {  # by rank, around the widths of vectors and tiles
    2: [(1, 2, 3, 7, 8, 15, 16, 17, 33, 64)],
    3: [(1, 2, 5, 6, 9), (1, 2, 3, 4, 8, 17)],
    4: [(1, 3, 4, 7, 9), (2, 5, 6, 8), (1, 3, 4, 16, 17)],
    5: [(2, 3), (3, 4), (2, 5), (1, 2, 3)],
}
VOCABULARY = 6
MAX_ELEMENTS, MAX_VALUE = 20_000, 100


class Rejected(Exception):
    """The step cannot be taken."""


@dataclass(eq=False)
class Node:
    symbol: object
    samples: list  # its values for each sample input, with their masks
    name: str

    @property
    def shape(self):
        return tuple(self.symbol.shape)

    @property
    def rank(self):
        return len(self.shape)

    @property
    def sizes(self):
        """Equal for two nodes only if their open sizes are too."""
        return [self.shape, *(tuple(sample.shape) for sample in self.samples)]

    def __repr__(self):
        return self.name


@dataclass
class Builder:
    keras: object
    random: Random
    dtype: str = "float32"
    depth: int = 0
    inputs: list = field(default_factory=list)
    nodes: list = field(default_factory=list)  # the float tensors that later steps may use
    used: set = field(default_factory=set)
    unary_calls: list = field(default_factory=list)  # (layer, its argument)

    @property
    def is_keras_3(self):
        return self.keras.__name__ == "keras"

    def pick(self, *choices):
        if not choices:
            raise Rejected
        return self.random.choice(choices)

    def chance(self, one_in=2):
        return self.random.random() < 1 / one_in

    def note(self, text):
        note("    " * self.depth + text)

    def layer(self, class_name, *args, **options):
        """A recipe may name a class that only the other generation has."""
        try:
            layer = getattr(self.keras.layers, class_name)(*args, **options)
        except (AttributeError, ValueError) as error:
            raise Rejected from error
        self.note(f"{layer.name} = {class_name}(*{args}, **{options})")
        return self._sometimes_frozen(layer)

    def input(self, shape, samples, dtype=None):
        import tensorflow as tf

        symbol = self.keras.Input(shape, dtype=(dtype := dtype or self.dtype))
        self.inputs.append(Node(symbol, [tf.constant(np.asarray(x, dtype)) for x in samples], symbol.name))
        self.note(
            f"{symbol.name} = Input({shape}, {dtype}), fed {[tuple(sample.shape) for sample in samples]}"
        )
        return self.inputs[-1]

    def call(self, function, *args, **kwargs):
        """Apply a layer, a model or an operation, and return its results as a list of nodes."""

        def run(select, **mode):
            given = map_structure(lambda x: select(x) if isinstance(x, Node) else x, (args, kwargs))
            return flatten(function(*given[0], **given[1], **mode))

        label = getattr(function, "name", None) or function.__name__
        is_new = not getattr(function, "built", True)
        mode = {"training": False} if isinstance(function, self.keras.layers.Layer) else {}
        try:
            symbols = run(lambda x: x.symbol)
            if is_new:
                randomize(function, self.random.getrandbits(32))
            samples = [run(lambda x, i=i: x.samples[i], **mode) for i in range(len(self.inputs[0].samples))]
        except Exception as error:  # Keras and TensorFlow raise all kinds
            self.note(f"# Keras rejects {label}: {type(error).__name__}")
            raise Rejected from error
        results = [
            Node(symbol, values, f"{label}#{len(self.nodes)}.{i}")
            for i, (symbol, *values) in enumerate(zip(symbols, *samples, strict=True))
        ]
        if not all(map(_is_usable, results)):
            raise Rejected
        self.note(f"{results} = {label}(*{args}, **{kwargs})  # {[x.shape for x in results]}")
        self.used.update(x for x in flatten([args, kwargs]) if isinstance(x, Node))
        self.nodes += [x for x in results if x.samples[0].dtype == self.dtype]
        if is_new and len(args) == 1 and isinstance(args[0], Node) and not kwargs:
            self.unary_calls.append((function, args[0]))
        return results

    def apply(self, class_name, x, *args, **options):
        return self.call(self.layer(class_name, *args, **options), x)[0]

    def like(self, x, axes=slice(None)):
        """A node with the sizes of `x` along `axes`: another one if there is any."""
        sizes = [shape[axes] for shape in x.sizes]
        fitting = [y for y in self.nodes if y.rank == x.rank and [s[axes] for s in y.sizes] == sizes]
        return self.pick(*[y for y in fitting if y is not x] or [x])

    def grow(self, steps):
        for _ in range(3 * steps):
            before = len(self.nodes)
            x = self.pick(*self.nodes) if self.chance(4) else self.nodes[-1]
            with suppress(Rejected):
                self._step(x)
            steps -= len(self.nodes) > before
            if not steps:
                return

    def model(self):
        """Every loose end is an output, so that no step goes untested."""
        outputs = [x for x in self.nodes if x not in self.used and x not in self.inputs]
        if not outputs:
            outputs = [self.apply("Dense", self.nodes[-1], 3)]
        inputs = [x for x in self.inputs if x in self.used]
        ends = [inputs if len(inputs) > 1 else inputs[0], self._structured(outputs)]
        model = self.keras.Model(*map_structure(lambda x: x.symbol, ends))
        self.note(f"{model.name} = Model(*{ends})")
        return model, inputs

    def _structured(self, outputs):
        """A file shows the order of an unusual dict only if each output has a layer of its own."""
        if len(outputs) == 1:
            return outputs[0]
        kinds = [
            list,
            lambda x: dict(zip(self.random.sample("abcdefghijklmnopqrstuvwxyz", len(x)), x, strict=True)),
        ]
        if self.depth and len({x.name.partition("#")[0] for x in outputs}) == len(
            outputs
        ) == self._last_calls(outputs):
            kinds.append(lambda x: {10 - i: each for i, each in enumerate(x)})
            kinds += [lambda x: OrderedDict(zip("zyxwvuts", x, strict=False))] * self.is_keras_3
        return self.pick(*kinds)(outputs)

    def _last_calls(self, outputs):
        """How many are the one result of a layer that is called once."""
        layers = [x.symbol._keras_history[0] for x in outputs]
        return sum(len(x._inbound_nodes) == 1 and len(flatten(x.output)) == 1 for x in layers)

    def submodel(self, shape, samples):
        inner = Builder(self.keras, self.random, self.dtype, self.depth + 1)
        inner.nodes.append(inner.input(shape, samples))
        inner.grow(self.pick(1, 2, 3))
        model, _ = inner.model()
        is_chain = [x for _, x in inner.unary_calls] == inner.nodes[:-1] and len(model.outputs) == 1
        if is_chain and self.chance():
            layers = [layer for layer, _ in inner.unary_calls]
            model = self.keras.Sequential([self.keras.Input(shape), *layers])
            self.note(f"{model.name} = the same as a Sequential")
        return self._sometimes_frozen(model)

    def _sometimes_frozen(self, layer):
        """That changes the order of the weights in an HDF5 file."""
        if self.chance(6):
            layer.trainable = False
            self.note(f"{layer.name}.trainable = False")
        return layer

    def _step(self, x):
        if self.depth < 2 and self.chance(10):
            model = self.submodel(x.shape[1:], x.samples)
            self.call(model, x)
            self.unary_calls.append((model, x))
        elif self.unary_calls and self.chance(10):
            shared, argument = self.pick(*self.unary_calls)
            self.call(shared, self.like(argument))
        else:
            [recipe] = self.random.choices(RECIPES, [each.weight_for(x) for each in RECIPES])
            recipe.function(self, x, self.pick(*recipe.class_names).format(f"{x.rank - 2}D"))


def _is_usable(node):
    """Keras declares wrong shapes for a few layers, which it then builds the next ones on."""
    for sample in map(np.asarray, node.samples):
        if not (2 <= sample.ndim == node.rank <= 5 and 0 < sample.size <= MAX_ELEMENTS):
            return False
        if any(declared not in (None, size) for declared, size in zip(node.shape, sample.shape, strict=True)):
            return False
        if not np.abs(sample).max() <= MAX_VALUE:
            return False
    return True


def _add_input(graph, shapes, is_open, rng):
    """Sequences may be ids or padded, and then mostly carry a mask."""
    kind = graph.pick("plain", "ids", "padded") if len(shapes[0]) == 3 else "plain"
    declared = [None if opened else size for size, opened in zip(shapes[0][1:], is_open, strict=True)]
    samples = [rng.standard_normal(shape).astype("float32") for shape in shapes]
    if kind == "plain":
        graph.nodes.append(graph.input(declared, samples))
        return
    masks = [rng.random(shape[:2]) < 0.7 for shape in shapes]
    if kind == "padded":
        graph.apply(
            "Masking", graph.input(declared, [x * m[..., None] for x, m in zip(samples, masks, strict=True)])
        )
    else:
        dtype = graph.pick("int32", "float32")
        ids = [(rng.integers(1, VOCABULARY, mask.shape) * mask).astype(dtype) for mask in masks]
        options = {"mask_zero": not graph.chance(4), "embeddings_initializer": "he_normal"}
        graph.apply("Embedding", graph.input(declared[:1], ids, dtype), VOCABULARY, declared[1], **options)


@contextmanager
def random_graph(keras, seed):
    """A model, and one or two inputs for it. Keras's global settings are those of the model meanwhile."""
    graph = Builder(keras, Random(seed))
    graph.dtype = "float64" if graph.chance(6) else "float32"
    data_format = "channels_first" if graph.is_keras_3 and graph.chance(6) else "channels_last"
    graph.note(f"random_graph({keras.__name__}, {seed})  # {graph.dtype}, {data_format}")
    keras.backend.clear_session()
    keras.utils.set_random_seed(seed)
    keras.mixed_precision.set_global_policy(graph.dtype)
    keras.backend.set_image_data_format(data_format)
    try:
        yield _grown(graph, np.random.default_rng(seed))
    finally:
        keras.mixed_precision.set_global_policy("float32")
        keras.backend.set_image_data_format("channels_last")


def _grown(graph, rng):
    """If the model leaves sizes open, its two inputs differ in them."""
    sizes = [graph.pick(*choices) for choices in SIZES[graph.pick(2, 3, 3, 3, 4, 4, 5)]]
    is_open = [graph.chance(3) for _ in sizes[:-1]] + [False]
    shapes = [(graph.pick(2, 1, 3, 7, 17), *sizes)]
    if any(is_open):
        shapes.append(
            (2, *(size + opened * graph.pick(1, 2, 3) for size, opened in zip(sizes, is_open, strict=True)))
        )
    for _ in range(graph.pick(1, 1, 2)):
        _add_input(graph, shapes, is_open, rng)
    graph.grow(graph.pick(2, 3, 4, 5, 6, 8))

    model, inputs = graph.model()
    feeds = [[x.samples[i].numpy() for x in inputs] for i in range(len(shapes))]
    return model, [feed if len(feed) > 1 else feed[0] for feed in feeds]
