"""Scoring on a real cluster of processes."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, normal, randomize

import fastinfer

distributed = pytest.importorskip("distributed")
da, dd, pd = (pytest.importorskip(name) for name in ("dask.array", "dask.dataframe", "pandas"))
pa, pq = (pytest.importorskip(name) for name in ("pyarrow", "pyarrow.parquet"))
scoring = pytest.importorskip("fastinfer.dask")

PIXELS = np.random.default_rng(0).integers(0, 17, (1200, 64)).astype("float32")
FRAME = pd.DataFrame(PIXELS).add_prefix("p").assign(id=[f"row{i}" for i in range(1200)])


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture(scope="module")
def digits():
    return fastinfer.load(Path(__file__).parents[1] / "examples" / "digits.keras")


def test_an_array_and_one_compilation_on_each_worker(client, digits):
    def compilations():
        return scoring._unpickled.cache_info().misses

    before = client.run(compilations)
    for _ in range(2):
        got = scoring.predict(digits, da.from_array(PIXELS, chunks=(70, 20)))
        assert (got.shape, got.dtype) == ((1200, 10), "float32")
        assert_close(got.compute(), digits.predict(PIXELS))
    assert max(count - before[worker] for worker, count in client.run(compilations).items()) == 1


def test_several_inputs_and_outputs(client, keras3):
    a, b = keras3.Input((2,), name="a"), keras3.Input((1,), name="b")
    y = keras3.layers.Dense(2)(keras3.layers.Concatenate()([a, b]))
    model = fastinfer.from_keras(randomize(keras3.Model([a, b], {"y": y, "z": b * 2})))
    x = normal(50, 3)
    want = model.predict([x[:, :2], x[:, 2]])
    got = scoring.predict(model, {"a": da.from_array(x[:, :2], 7), "b": da.from_array(x[:, 2], 20)})
    assert_close({key: each.compute() for key, each in got.items()}, want)

    frame = dd.from_pandas(pd.DataFrame(x, columns=["u", "v", "b"], index=range(100, 150)), 3)
    table = scoring.predict(model, frame, columns={"a": ["u", "v"]}, keep=["v"]).compute()
    assert (list(table.columns), list(table.index)) == (["v", "y_0", "y_1", "z"], list(range(100, 150)))
    assert_close(table.to_numpy(), np.hstack([x[:, 1:2], want["y"], want["z"]]))


def test_a_folder_of_parquet_files(client, digits, tmp_path):
    dd.from_pandas(FRAME, 5).to_parquet(tmp_path / "in")
    scoring.predict_parquet(digits, tmp_path / "in", tmp_path / "out", keep=["id"])
    table = pd.read_parquet(tmp_path / "out")
    assert list(table.pop("id")) == list(FRAME["id"])
    assert_close(table.to_numpy(), digits.predict(PIXELS))
    with pytest.raises(fastinfer.InputError, match="not empty"):
        scoring.predict_parquet(digits, tmp_path / "in", tmp_path / "out", keep=["id"])


def test_ids_and_times_keep_their_digits(keras3, tmp_path):
    ids, t = keras3.Input((2,), dtype="int64", name="ids"), keras3.Input((1,), dtype="float64", name="t")
    same = [keras3.layers.Identity(name="i")(ids), keras3.layers.Identity(name="s", dtype="float64")(t)]
    model, large = fastinfer.from_keras(keras3.Model([ids, t], same)), 2**62 + 1
    table = {"a": [large, 1], "b": [2.0, 3.0], "t": [1.7e9 + 0.5, 1], "key": [large, None]}
    pq.write_table(pa.table(table), tmp_path / "in.parquet")
    with pytest.importorskip("dask").config.set(scheduler="sync"):
        run = partial(scoring.predict_parquet, model, tmp_path / "in.parquet")
        run(tmp_path / "out", columns={"ids": ["a", "b"]}, keep=["key"])
        with pytest.raises(fastinfer.InputError, match="'key' has missing values"):
            run(tmp_path / "other", columns={"ids": ["a", "key"]})
        with pytest.raises(fastinfer.InputError, match="columns has the keys"):
            run(tmp_path / "other", columns={"ids": ["a", "b"], "time": ["b"]})
    want = {"key": table["key"], "i_0": table["a"], "i_1": [2, 3], "s": table["t"]}
    assert pq.read_table(tmp_path / "out").to_pydict() == want


def test_mistakes_show_before_any_work(digits, keras3):
    frame, x = dd.from_pandas(FRAME, 2), keras3.Input((3,))
    for call, message in [
        (lambda: scoring.predict(digits, frame), "gets 65 columns"),
        (lambda: scoring.predict(digits, frame, keep=["name"]), "lacks the columns"),
        (lambda: scoring.predict(digits, da.zeros((5, 3))), "expected shape"),
        (lambda: scoring.predict(digits, PIXELS), "not ndarray"),
        (
            lambda: scoring.predict(fastinfer.from_keras(keras3.Model(x, x - keras3.ops.mean(x, 0))), frame),
            "other rows",
        ),
    ]:
        with pytest.raises(fastinfer.FastInferError, match=message):
            call()


def test_every_row_comes_back_once_though_a_worker_dies(client, digits, tmp_path):
    marker = tmp_path / "died"

    def die_once(scored):
        if "row600" in set(scored["id"]) and not marker.exists():
            marker.touch()
            os._exit(1)
        return scored

    workers = set(client.run(os.getpid).values())
    scored = scoring.predict(digits, dd.from_pandas(FRAME, 24, sort=False), keep=["id"])
    table = scored.map_partitions(die_once, meta=scored._meta).compute()
    assert marker.exists() and not workers <= set(client.run(os.getpid).values())
    assert list(table.pop("id")) == list(FRAME["id"])
    assert_close(table.to_numpy(), digits.predict(PIXELS))
