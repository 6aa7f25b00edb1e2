"""The Spark and Ray examples of the docs, on real clusters on loopback. They need `test-clusters`."""

import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

import fastinfer

pytestmark = pytest.mark.slow

X = normal(500, 2)


def example(word):
    page = (Path(__file__).parents[2] / "docs/scoring.md").read_text()
    (code,) = [block for block in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if word in block]
    return code


@pytest.fixture(scope="module", params=["plain", "traced"])
def models(request):
    """In fastinfer, and what Keras makes of X. No worker can import the traced layer's class."""
    keras = pytest.importorskip("keras")

    class Squash(keras.layers.Layer):
        def call(self, x):
            return x / (1 + abs(x))

    middle = Squash() if request.param == "traced" else keras.layers.ReLU()
    model = randomize(
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(8), middle, keras.layers.Dense(1)])
    )
    return fastinfer.from_keras(model, threads=1), keras_result(model, X)[:, 0]


@pytest.fixture(scope="module")
def spark(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("PYSPARK_PYTHON", sys.executable)
        builder = pytest.importorskip("pyspark.sql").SparkSession.builder.master("local[2]")
        settings = {"spark.ui.enabled": "false", "spark.driver.host": "127.0.0.1"}
        settings["spark.sql.warehouse.dir"] = str(tmp_path_factory.mktemp("warehouse"))
        with builder.config(map=settings).getOrCreate() as session:
            yield session


@pytest.fixture(scope="module")
def ray():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # on any system, it keeps Ray on loopback
        patch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
        ray = pytest.importorskip("ray")
        # Even with the dashboard and the reports off, that process would ask clouds' metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        ray.init(
            "local",
            num_cpus=2,
            num_gpus=0,
            object_store_memory=200 << 20,
            include_dashboard=False,
            _temp_dir=folder,
        )
        yield ray
        ray.shutdown()


def assert_scores(frame, expected):
    frame = frame.sort_values("id")
    assert list(frame["id"]) == list(range(len(X)))
    assert_close(np.array(list(frame["score"]), "float32"), expected)


def test_spark(spark, models):
    rows = [(i, *row) for i, row in enumerate(X.tolist())]
    table = spark.createDataFrame(rows, "id long, age double, income double").repartition(3)
    names = {
        "spark": spark,
        "table": table,
        "model": models[0],
        "features": ["age", "income"],
        "__name__": "__main__",
    }
    exec(example("spark."), names)
    assert_scores(names["scores"].toPandas(), models[1])


def test_ray(ray, models):
    dataset = ray.data.from_items(
        [{"id": i, "features": row} for i, row in enumerate(X)], override_num_blocks=3
    )
    names = {"ray": ray, "dataset": dataset, "model": models[0], "__name__": "__main__"}
    exec(example("map_batches"), names)
    assert_scores(names["scores"].to_pandas(), models[1])
