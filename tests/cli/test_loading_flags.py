"""Models with code of their own, and TensorFlow's formats, through the commands."""

import importlib.util
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize

from fastinfer.cli import main

CODE = """
import keras

print("a line that must stay out of the results")


class Gate(keras.layers.Layer):
    def build(self, shape):
        self.dense = keras.layers.Dense(shape[-1])
        self.dense.build(shape)

    def call(self, x):
        return x * keras.ops.sigmoid(self.dense(x))


class Tagger(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.table, self.head = keras.layers.Embedding(9, 4), keras.layers.Dense(2)

    def call(self, ids):
        return self.head(keras.ops.mean(self.table(ids), 1))
"""
X, IDS = normal(5, 3), np.array([[1, 2, 8], [0, 3, 3]], "int32")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with the code, two models and their rows; and what Keras makes of the rows."""
    keras, folder = pytest.importorskip("keras"), tmp_path_factory.mktemp("project")
    (folder / "my_layers.py").write_text(CODE)
    spec = importlib.util.spec_from_file_location("trained_with", folder / "my_layers.py")
    spec.loader.exec_module(code := importlib.util.module_from_spec(spec))
    gated = randomize(keras.Sequential([keras.Input((3,), name="x"), code.Gate(), keras.layers.Dense(2)]))
    (tagger := code.Tagger())(IDS)
    for name, model, x in (("gated", gated, X), ("tagger", randomize(tagger), IDS)):
        model.save(folder / f"{name}.keras")
        np.save(folder / f"{name}.npy", x)
        np.savetxt(folder / f"{name}.csv", x, "%.9g", ",")
    gated.export(str(folder / "exported"), verbose=False)
    yield folder, {"gated": keras_result(gated, X), "tagger": keras_result(tagger, IDS)}
    sys.modules.pop("my_layers", None)


@pytest.fixture
def expected(project, monkeypatch):
    monkeypatch.chdir(project[0])
    return project[1]


def run(capsys, line):
    status = main(line.split())
    output, error = capsys.readouterr()
    assert status == 0, error
    return output


def scores(capsys, line):
    return np.loadtxt(run(capsys, f"predict {line}").splitlines(), "float32", delimiter=",", skiprows=1)


@pytest.mark.parametrize("code", ["my_layers.py", "my_layers"])
def test_predict_takes_a_file_or_a_module(expected, capsys, code):
    assert_close(scores(capsys, f"gated.keras gated.csv --custom-objects {code}"), expected["gated"])


@pytest.mark.parametrize("rows", ["tagger.npy", "tagger.csv --input-spec int32:3"])
def test_a_subclassed_model_takes_its_inputs_from_the_rows_or_a_flag(expected, capsys, rows):
    assert_close(scores(capsys, f"tagger.keras {rows} --custom-objects my_layers.py"), expected["tagger"])


@pytest.mark.parametrize("model", ["gated.keras", "tagger.keras --input-spec int32:3"])
def test_inspect_and_verify_take_traced_models(expected, capsys, model):
    assert "total" in run(capsys, f"inspect {model} --profile --custom-objects my_layers.py")
    assert "agrees with keras" in run(capsys, f"verify {model} --custom-objects my_layers.py")


@pytest.mark.parametrize("model", ["exported", "exported/saved_model.pb --signature serve"])
def test_every_command_takes_a_saved_model(expected, capsys, model):
    path, _, flags = model.partition(" ")
    assert_close(scores(capsys, f"{path} gated.csv {flags}"), expected["gated"])
    assert "output_0" in run(capsys, f"inspect {model} --profile")
    assert "agrees with tensorflow" in run(capsys, f"verify {model}")


def test_keras_2s_folders_checkpoints_and_tensorflow_js(keras2, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model = randomize(keras2.Sequential([keras2.layers.Dense(2, input_shape=(3,), name="d")]))
    model.save("folder")
    model.save_weights("checkpoints/last")
    Path("architecture.json").write_text(model.to_json())
    pairs = list(zip(("d/kernel", "d/bias"), model.get_weights(), strict=True))
    listed = [{"name": name, "shape": x.shape, "dtype": "float32"} for name, x in pairs]
    manifest = [{"paths": ["shard.bin"], "weights": listed}]
    Path("model.json").write_text(
        json.dumps({"modelTopology": json.loads(model.to_json()), "weightsManifest": manifest})
    )
    Path("shard.bin").write_bytes(b"".join(x.tobytes() for _, x in pairs))
    np.save("rows.npy", X)
    capsys.readouterr()
    for path, flags in [("folder", ""), ("architecture.json", "--weights checkpoints"), ("model.json", "")]:
        assert_close(scores(capsys, f"{path} rows.npy {flags}"), keras_result(model, X))
        assert "Total parameters: 8" in run(capsys, f"inspect {path} {flags}")
        assert (main(f"verify {path} {flags}".split()) == 0) == (path != "model.json")
        assert ("nothing to compare with" in capsys.readouterr().err) == (path == "model.json")


def test_a_subclassed_model_without_its_code(expected, capsys):
    assert main(["predict", "tagger.keras", "tagger.csv"]) == 1
    assert "Pass the class with --custom-objects, or" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gated.keras --custom-objects my_layers.py", "exported"])
def test_bench_checks_such_models_against_their_original(expected, capsys, model):
    output = run(capsys, f"bench {model} --engine tf-function")
    assert "unchecked" not in output and "The fastest other engine" in output


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "--custom-objects"),
        ("--custom-objects absent.py", "there is no file 'absent.py'"),
        ("--custom-objects absent.layers", "there is no module 'absent'"),
        ("--custom-objects broken.py", "ZeroDivisionError: division by zero"),
        ("--custom-objects my_layers.py --input-spec int32:3", "no effect"),
    ],
)
def test_errors_name_the_flag(expected, project, capsys, flags, words):
    (project[0] / "broken.py").write_text("1 / 0")
    assert main(f"inspect gated.keras {flags}".split()) == 1
    assert words in "".join(capsys.readouterr())
