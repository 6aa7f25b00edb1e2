"""The clients of KServe and Triton. FASTINFER_TEST_CLIENTS is a Python with the `test-clients` extra."""

import json
import os
import subprocess
from pathlib import Path

import grpc
import numpy as np
import pytest
from reference import assert_close, keras_result, normal, randomize
from served import NO_PROXY, grpc_predict, serving

PYTHON = os.environ.get("FASTINFER_TEST_CLIENTS")
SCRIPT = Path(__file__).with_name("clients.py")


@pytest.mark.slow
@pytest.mark.skipif(not PYTHON, reason="needs FASTINFER_TEST_CLIENTS")
@pytest.mark.parametrize("kind", ["keras", "SavedModel"])
def test_every_client_gets_keras_result(keras3, tmp_path, kind):
    model = randomize(keras3.Sequential([keras3.Input((3,), name="x"), keras3.layers.Dense(2)]))
    (folder := tmp_path / "models").mkdir()
    model.save(folder / "model.keras") if kind == "keras" else model.export(str(folder / "1"))
    x, direct = normal(4, 3), {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with serving(tmp_path, f"--model_dir={folder}", "--model_name=m") as server:
        results = []
        for client in ("kserve", "triton"):
            command = [PYTHON, "-I", SCRIPT, client, str(server.port), str(server.grpc_port), "m"]
            output = subprocess.check_output(command, input=json.dumps(x.tolist()), text=True, env=direct)
            results += json.loads(output.splitlines()[-1]).values()
        with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}", NO_PROXY) as channel:
            reply = grpc_predict(channel, "m", {"x": x})
    results.append(reply.outputs["output_0"].float_val)
    assert len(results) == 8
    for y in results:
        assert_close(np.float32(y).reshape(4, 2), keras_result(model, x))
