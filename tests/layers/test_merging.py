import numpy as np
from reference import assert_matches_keras, normal

ELEMENTWISE = ("Add", "Average", "Maximum", "Minimum", "Multiply")


def test_elementwise_merges(keras):
    x, y, row = keras.Input((None, 4)), keras.Input((None, 4)), keras.Input((4,))
    outputs = [getattr(keras.layers, name)()([x, y, row]) for name in ELEMENTWISE]
    outputs += [
        keras.layers.Subtract()([x, y]),
        *(keras.layers.Concatenate(axis)([x, y]) for axis in (1, -1)),
    ]
    # As many steps as rows, so that NumPy's way to broadcast would run, and be wrong.
    given = [normal(3, 3, 4), normal(3, 3, 4, seed=1), normal(3, 4, seed=2)]
    assert_matches_keras(keras.Model([x, y, row], outputs), given)


def test_merges_promote_dtypes(keras3):
    x, ids = keras3.Input((4,)), keras3.Input((4,), dtype="int32")
    layers = keras3.layers
    outputs = [layers.Concatenate()([x, ids]), layers.Multiply()([ids, x]), layers.Add()([ids, ids])]
    given = [normal(2, 4), np.arange(8, dtype="int32").reshape(2, 4)]
    assert_matches_keras(keras3.Model([x, ids], outputs), given)


def test_dot(keras):
    shapes = [(4,), (4,), (3, 4), (4, 5), (2, 4, 3)]
    u, v, a, b, c = inputs = [keras.Input(shape) for shape in shapes]
    dot = keras.layers.Dot
    outputs = [
        dot(1)([u, v]),
        dot(-1, normalize=True)([u, v]),
        dot((2, 1))([a, b]),
        dot((2, 1), normalize=True)([a, u]),
        dot((1, 2))([u, a]),
        dot(2)([c, a]),
        dot((1, 2))([b, c]),
    ]
    assert_matches_keras(
        keras.Model(inputs, outputs), [normal(2, *shape, seed=i) for i, shape in enumerate(shapes)]
    )


def test_masks_through_merges_and_other_layers(keras):
    """A masked mean shows which steps each result's mask lets through."""
    layers = keras.layers
    inputs = [keras.Input((5, 3)) for _ in range(3)]
    a, b, plain = layers.Masking()(inputs[0]), layers.Masking()(inputs[1]), inputs[2]
    merges = [getattr(layers, name) for name in (*ELEMENTWISE, "Subtract", "Concatenate")]
    results = [merge()(pair) for merge in merges for pair in ([a, b], [plain, b])]
    results.append(layers.Concatenate(1)([a, b]))
    others = [layers.Identity(), layers.Rescaling(2, 1), layers.Normalization(None, mean=1, variance=2)]
    others += [layers.Dense(2), layers.Dropout(0.5), layers.ELU(), layers.Reshape((5, 3))]
    others += [layers.BatchNormalization(), layers.LayerNormalization(), layers.UnitNormalization()]
    results += [layer(a) for layer in others]
    given = [normal(2, 5, 3, seed=seed) for seed in range(3)]
    given[0][:, 3:], given[1][:, ::2] = 0, 0
    model = keras.Model(inputs, [*results, *(layers.GlobalAveragePooling1D()(y) for y in results)])
    assert_matches_keras(model, given)
