"""DenseFeatures of tf.keras, with each kind of column."""

import numpy as np
import pytest
from reference import assert_close, assert_matches_keras, normal, predictor, save

import fastinfer
from fastinfer.errors import InputError, UnsupportedError

FEATURES = {
    "age": np.array([18, 25, 70, np.inf], "float32"),
    "place": normal(4, 2),
    "rooms": np.array([[1], [2], [-1], [7]], "int32"),
    "ids": np.array([[0, 3, 3], [-1, -1, -1], [2, -1, 99], [-5, 1, 0]]),
    "colour": np.array(["red", "", "mauve", "grün"], object),
    "tags": np.array([["a", "b"], ["", "b"], ["", ""], ["z", "a"]], object),
    "tag_weights": np.array([[0.5, 2], [0, -1], [0, 0], [3, 4]], "float32"),
}


@pytest.fixture
def fc():
    return pytest.importorskip("tensorflow").feature_column


def model_of(keras, groups):
    inputs = {
        key: keras.Input(x.shape[1:], name=key, dtype="string" if x.dtype == object else x.dtype)
        for key, x in FEATURES.items()
    }
    return keras.Model(inputs, [keras.layers.DenseFeatures(group)(inputs) for group in groups])


def test_numbers_and_indicators(keras2, fc):
    listed, place = fc.categorical_column_with_vocabulary_list, fc.numeric_column("place", 2, [0, 0])
    ages, places = fc.bucketized_column(fc.numeric_column("age"), [25, 40]), fc.bucketized_column(place, [0])
    tags, ids = listed("tags", ["b", "a"]), fc.categorical_column_with_identity("ids", 4)
    categorical = [
        *(tags, ids, places, listed("colour", [b"red", "grün".encode()], num_oov_buckets=5)),
        listed("rooms", [7, 1], default_value=1),
        fc.weighted_categorical_column(tags, "tag_weights"),
        fc.crossed_column(["colour", tags, "rooms"], 50),
        fc.crossed_column([fc.crossed_column([ids, ages], 9), places], 500, hash_key=5),
    ]
    others = [
        fc.categorical_column_with_hash_bucket("tags", 7),
        fc.categorical_column_with_hash_bucket("rooms", 70, pytest.importorskip("tensorflow").int32),
        fc.categorical_column_with_identity("ids", 4, default_value=2),
        listed("colour", ["mauve", "red"], default_value=0),
    ]
    groups = [[place, fc.numeric_column("rooms"), ages, places, *map(fc.indicator_column, categorical)]]
    groups.append([*map(fc.indicator_column, others)])
    groups.append([fc.indicator_column(listed("ids", [3, 0], num_oov_buckets=9))])
    assert_matches_keras(model_of(keras2, groups), FEATURES)


def test_embeddings(keras2, fc, tmp_path):
    tags = fc.categorical_column_with_vocabulary_list("tags", ["b", "a"])
    weighted = fc.weighted_categorical_column(tags, "tag_weights")
    groups = [
        [
            fc.embedding_column(weighted, 3, combiner, max_norm=0.5),
            fc.embedding_column(tags, 3, combiner, trainable=False),
            fc.embedding_column(fc.categorical_column_with_identity("ids", 100), 2, combiner),
        ]
        for combiner in ("sum", "mean", "sqrtn")
    ]
    model = model_of(keras2, groups)
    assert_matches_keras(model, FEATURES)
    ours = fastinfer.load(save(model, tmp_path, "h5"))
    assert_close(ours.get_weights(), model.get_weights())
    for key, problem in [("ids", "not in the range 0 to 99"), ("tag_weights", "must be 0 where")]:
        with pytest.raises(InputError, match=problem):
            ours.predict({**FEATURES, key: FEATURES[key] + 1})


def test_refused_columns(keras2, fc, tmp_path):
    (tmp_path / "colours.txt").write_text("red\n")
    in_file = fc.categorical_column_with_vocabulary_file("colour", str(tmp_path / "colours.txt"))
    coarse, fine = (fc.bucketized_column(fc.numeric_column("age"), x) for x in ([30], [20, 40]))
    groups = [[fc.indicator_column(in_file)], [fc.numeric_column("age", normalizer_fn=abs)]]
    groups.append([coarse, fc.indicator_column(fine)])
    with pytest.raises(UnsupportedError) as refusal:
        predictor(save(model_of(keras2, groups), tmp_path, "h5"))
    for reason in ("'colour' is in another file", "normalizer_fn of 'age'", "named 'age_bucketized'"):
        assert reason in str(refusal.value)


def test_a_sequential_takes_its_inputs_from_its_columns(keras2, fc):
    tags = fc.categorical_column_with_vocabulary_list("tags", ["b", "a"])
    rooms = fc.categorical_column_with_identity("rooms", 8)
    columns = [fc.numeric_column("place", 2), fc.numeric_column("rooms"), fc.embedding_column(tags, 2)]
    columns.append(fc.indicator_column(fc.crossed_column([rooms, "tags"], 9)))
    model = keras2.Sequential([keras2.layers.DenseFeatures(columns), keras2.layers.Dense(2)])
    model.predict(FEATURES, verbose=0)
    assert_matches_keras(model, FEATURES, formats=["keras"])
    # HDF5 records no shapes, so a categorical feature has one value in a row.
    assert_matches_keras(model, {**FEATURES, "tags": FEATURES["colour"]}, formats=["h5"])
