"""Loading a model costs more than running a layer, so tests put many layers into one."""


def side_by_side(keras, shape, layers, dtype="float32"):
    """A model that gives its one input to each of `layers`."""
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, [layer(x) for layer in layers])
