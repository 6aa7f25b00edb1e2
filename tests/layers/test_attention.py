import zipfile

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, normal, predictor, save

from fastinfer.util.nest import flatten


def sequences(keras):
    """Inputs for queries, values and an explicit mask. The arrays pad some steps, and all of one row."""
    inputs = [keras.Input((None, 6)), keras.Input((None, 6)), keras.Input((None, None), dtype="bool")]
    query, value = normal(3, 4, 6), normal(3, 5, 6, seed=1)
    query[0, 2:] = value[0, 3:] = value[1, :1] = value[2] = 0
    return inputs, [query, value, normal(3, 4, 5) > -0.5]


def check(keras, build, masked):
    """`build` gets a source of new queries and values, because MultiHeadAttention uses up their masks."""
    inputs, arrays = sequences(keras)

    def fresh():
        return [keras.layers.Masking()(x) if masked else x for x in inputs[:2]]

    model = keras.Model(inputs, flatten(build(fresh, inputs[2])))
    assert_matches_keras(model, arrays, [arrays[0][:1, :1], arrays[1][:1, :2], arrays[2][:1, :1, :2]])


@pytest.mark.parametrize("masked", [False, True])
def test_multi_head_attention(keras, masked):
    layer = keras.layers.MultiHeadAttention

    def build(fresh, mask):
        query, value = fresh()
        return [
            layer(2, 3)(*fresh()),
            layer(3, 4, value_dim=2, use_bias=False, output_shape=(2, 3))(*fresh(), use_causal_mask=True),
            layer(1, 5, dropout=0.1)(*fresh(), attention_mask=mask),
            layer(2, 2, output_shape=(4,))(*fresh(), attention_mask=mask, return_attention_scores=True),
            layer(2, 3)(query=query, value=value, key=keras.layers.Dense(2)(value)),
        ]

    check(keras, build, masked)


@pytest.mark.parametrize("masked", [False, True])
def test_grouped_heads_gates_and_windows(keras3, masked):
    grouped, multi_head = keras3.layers.GroupQueryAttention, keras3.layers.MultiHeadAttention

    def build(fresh, mask):
        return [
            grouped(3, 4, 2)(*fresh(), use_causal_mask=True),
            grouped(2, 3, 1, use_bias=False)(*fresh(), attention_mask=mask, return_attention_scores=True),
            grouped(2, 2, 2, use_gate=True, sliding_window=2, dropout=0.1)(*fresh()),
            multi_head(2, 3, value_dim=4, use_gate=True, sliding_window=3)(*fresh(), use_causal_mask=True),
        ]

    check(keras3, build, masked)


@pytest.mark.parametrize("masked", [False, True])
def test_single_head_attention(keras, masked):
    layers = keras.layers

    def build(fresh, mask):
        query, value = fresh()
        return [
            layers.Attention()([query, value]),
            layers.Attention(use_scale=True)([query, value, layers.Dense(6)(value)], use_causal_mask=True),
            layers.Attention(use_scale=True, score_mode="concat")(
                [query, value], return_attention_scores=True
            ),
            layers.AdditiveAttention(dropout=0.1)([query, value]),
            layers.SimpleRNN(2)(layers.AdditiveAttention(use_scale=False)([query, query])),
            layers.Identity()(mask),
        ]

    check(keras, build, masked)


def test_masks_through_two_transformer_blocks(keras):
    layers = keras.layers
    inputs = keras.Input((None,), dtype="int32")
    x = layers.Embedding(9, 4, mask_zero=True)(inputs)
    attended = []
    for _ in range(2):
        x = layers.Dropout(0.1)(x)
        attended.append(layers.MultiHeadAttention(2, 3)(x, x))
        x = layers.LayerNormalization()(layers.Add()([x, attended[-1]]))
    model = keras.Model(inputs, [layers.GRU(2)(y) for y in (x, *attended)])
    assert_matches_keras(model, np.array([[1, 2, 3, 0, 0], [0, 4, 5, 6, 7]], "int32"))


@pytest.mark.parametrize("step", [1, -1])
def test_which_of_two_siblings_runs_first_decides_whether_a_mask_is_still_there(keras3, step):
    layers, inputs = keras3.layers, keras3.Input((4, 3))
    x, rows = layers.Masking()(inputs), normal(2, 4, 3) * np.float32([1, 1, 0, 0])[:, None]
    siblings = [layers.GlobalAveragePooling1D()(x), layers.MultiHeadAttention(1, 2)(x, x)]
    assert_matches_keras(keras3.Model(inputs, siblings[::step]), rows)


def test_grouped_attention_under_the_alias_that_older_files_use(keras3, tmp_path):
    x = keras3.Input((4, 3))
    model = keras3.Model(x, keras3.layers.GroupQueryAttention(2, 2, 1)(x, x))
    path = tmp_path / "alias.keras"
    with zipfile.ZipFile(save(model, tmp_path, "keras")) as new, zipfile.ZipFile(path, "w") as old:
        for name in new.namelist():
            old.writestr(name, new.read(name).replace(b'"GroupedQueryAttention"', b'"GroupQueryAttention"'))
    assert_close(predictor(path)(normal(2, 4, 3)), model(normal(2, 4, 3)).numpy())


def test_attention_axes(keras):
    layer = keras.layers.MultiHeadAttention
    inputs = [keras.Input((3, 4, 5)), keras.Input((3, 4, 3, 4), dtype="bool")]
    x, mask = inputs
    results = [
        layer(2, 3)(x, x, attention_mask=mask, return_attention_scores=True),
        layer(2, 3, attention_axes=(1,))(x, x, return_attention_scores=True),
        layer(2, 3, attention_axes=(2,))(x, x),
    ]
    allowed = normal(2, 3, 4, 3, 4) > 0
    allowed[0, 1, 2] = False
    assert_matches_keras(keras.Model(inputs, flatten(results)), [normal(2, 3, 4, 5), allowed])


def test_einsum_dense(keras):
    layer = keras.layers.EinsumDense
    x = keras.Input((3, 4))
    results = [
        layer("abc,cd->abd", (None, 5), bias_axes="d", activation="relu")(x),
        layer("abc,cde->abde", (3, 2, 5), bias_axes="de")(x),
        layer("abc,cde->adbe", (2, 3, 5), bias_axes="d")(x),
        layer("abc,bcd->ad", 6)(x),
        layer("abc,bcd->abd", (3, 2), bias_axes="bd")(x),
        layer("...x,xy->...y", 7, bias_axes="y")(x),
        layer("ab...,bc->ac...", 2, bias_axes="c")(x),
    ]
    assert_matches_keras(keras.Model(x, results), normal(2, 3, 4))


def test_a_query_mask_given_by_hand(keras3):
    """MultiHeadAttention ignores it, and GroupQueryAttention does not."""
    x, mask = keras3.Input((3, 4)), keras3.Input((3,), dtype="bool")
    layers = [keras3.layers.MultiHeadAttention(2, 2), keras3.layers.GroupQueryAttention(2, 2, 1)]
    model = keras3.Model([x, mask], [layer(x, x, query_mask=mask) for layer in layers])
    assert_matches_keras(model, [normal(1, 3, 4), np.array([[True, False, True]])], formats=["keras"])
