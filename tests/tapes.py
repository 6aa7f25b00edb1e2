"""The one way in which tests compare derivatives with those of TensorFlow's `GradientTape`."""

import numpy as np
from reference import assert_close

from fastinfer.formats.keras.live import saved_from_keras
from fastinfer.graph import oracle
from fastinfer.lowering.lower import Derivative, Request, lower
from fastinfer.util.nest import flatten, map_structure


def taped_gradients(function, x):
    """Random output gradients, and the outputs followed by their gradients by each input of floats."""
    import tensorflow as tf

    x, rng = map_structure(tf.constant, x), np.random.default_rng(0)
    sources = [each for each in flatten(x) if each.dtype.is_floating]
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = [tf.convert_to_tensor(y) for y in flatten(function(x))]
    floats = [y for y in outputs if y.dtype.is_floating]
    seeds = [rng.standard_normal(y.shape).astype(y.dtype.name) for y in floats]
    gradients = tape.gradient(floats, sources, [*map(tf.constant, seeds)], unconnected_gradients="zero")
    return seeds, [np.asarray(tf.convert_to_tensor(each)) for each in (*outputs, *gradients)]


def taped_jacobians(function, x):
    import tensorflow as tf

    x = map_structure(tf.constant, x)
    sources = [each for each in flatten(x) if each.dtype.is_floating]
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as tape:
        tape.watch(sources)
        outputs = flatten(function(x))
    blocks = [
        tape.batch_jacobian(y, each, "zero", experimental_use_pfor=False)
        for y in outputs
        if y.dtype.is_floating
        for each in sources
    ]
    return [np.asarray(each) for each in (*outputs, *blocks)]


def interpreted(keras_model, *kinds, training=False):
    """A function of flat inputs, run by the oracle. That needs no compiler, and so is quick."""
    saved = saved_from_keras(keras_model)
    lowered = lower(
        saved, Request(derivatives=tuple(Derivative(kind, None) for kind in kinds), training=training)
    )
    weights, positions = saved.list_weights(lowered.needs)
    used = [weights[positions[key]] for key in lowered.weights]
    return lambda *inputs: oracle.run(lowered.graph, used, flatten(inputs))


def assert_gradient_matches(gradient, keras_model, x, tolerance=5e-5):
    """`gradient` takes [x, v]. Where TensorFlow's is not finite, there is nothing to agree with."""
    seeds, want = taped_gradients(lambda x: keras_model(x, training=False), x)
    got = gradient([*flatten(x), *seeds])
    assert_close([np.where(np.isfinite(b), a, b) for a, b in zip(got, want, strict=True)], want, tolerance)
