"""The server with models that have code of their own."""

import signal

import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize
from served import eventually, save_version, serving

CODE = """
import os, pathlib
import keras

with pathlib.Path(__file__).with_name("imports").open("a") as file:
    print(os.getpid(), file=file)


class Centre(keras.layers.Layer):
    def call(self, x):
        return x - keras.ops.mean(x, axis=1, keepdims=True)
"""


@pytest.mark.slow
def test_workers_share_one_trace_and_sighup_retries_one_that_failed(keras3, tmp_path):
    (tmp_path / "code.py").write_text("1 / 0")
    exec(CODE, code := {"__file__": str(tmp_path / "code.py"), "__name__": "trained_with"})
    (tmp_path / "imports").unlink()
    model = randomize(keras3.Sequential([keras3.Input((None, 2)), code["Centre"](), keras3.layers.Dense(1)]))
    save_version(model, tmp_path / "m", 1)
    entry = f"name: 'm' base_path: '{tmp_path}/m' custom_objects: '{tmp_path}/code.py'"
    (tmp_path / "config").write_text(f"model_config_list {{ config {{ {entry} }} }}")
    with serving(tmp_path, f"--model_config_file={tmp_path}/config", "--workers=2", "--port=0") as server:
        eventually(lambda: server.log.read_text().count("ZeroDivisionError") == 2)
        (tmp_path / "code.py").write_text(CODE)
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: server.log.read_text().count("Serving version 1") == 2)
        for x in (normal(1, 3, 2), normal(2, 7, 2)):
            reply = server.predict("m", {"instances": x.tolist()})[1]
            assert_close(np.array(reply["predictions"], "float32"), keras_result(model, x))
        assert server.predict("m", {"instances": [[1, 2]]})[0] == 400
    assert len((tmp_path / "imports").read_text().split()) == 1
