"""Puts load on a port of this machine: REST with wrk, and gRPC with h2load."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np

from fastinfer.compare.process import usable_cores
from fastinfer.lowering.feeds import Port
from fastinfer.serve.messages import MESSAGES

_PREDICT = "/tensorflow.serving.PredictionService/Predict"
_SCRIPT = """
wrk.method, wrk.body = "POST", io.open("{body}", "rb"):read("*a")
{headers}
function done(summary, latency)
  local e = summary.errors
  print(summary.requests, summary.duration / 1e6, latency:percentile(99),
        e.connect + e.read + e.write + e.status + e.timeout)
end
"""


@dataclass(frozen=True)
class Turn:
    requests: float
    seconds: float
    p99: float  # microseconds


@dataclass(frozen=True)
class Driver:
    """Sends one random row, again and again."""

    protocol: str  # "json", "binary" or "grpc"
    port: int
    input: Port
    folder: Path

    def run(self, at_once: int, seconds: int) -> Turn:
        row = np.random.default_rng(0).standard_normal([n or 1 for n in self.input.shape]).astype("float32")
        return (self._grpc if self.protocol == "grpc" else self._rest)(row, at_once, seconds)

    def _rest(self, row: np.ndarray, at_once: int, seconds: int) -> Turn:
        body, headers, path = json.dumps({"instances": row.tolist()}).encode(), "", "v1/models/model:predict"
        if self.protocol == "binary":
            size, path = {"binary_data_size": row.nbytes}, "v2/models/model/infer"
            described = {"name": self.input.name, "shape": row.shape, "datatype": "FP32", "parameters": size}
            text = json.dumps({"inputs": [described], "parameters": {"binary_data_output": True}}).encode()
            body = text + row.tobytes()
            headers = f'wrk.headers["Inference-Header-Content-Length"] = "{len(text)}"'
        (self.folder / "body").write_bytes(body)
        (script := self.folder / "wrk.lua").write_text(
            _SCRIPT.format(body=self.folder / "body", headers=headers)
        )
        flags = ["-t1", f"-c{at_once}", f"-d{seconds}s", "--timeout=10s", f"--script={script}"]
        output = _output_of("wrk", *flags, f"http://127.0.0.1:{self.port}/{path}")
        *figures, errors = map(float, output.splitlines()[-1].split())
        if errors:
            sys.exit(f"{errors:.0f} requests to {path} failed")
        return Turn(*figures)

    def _grpc(self, row: np.ndarray, at_once: int, seconds: int) -> Turn:
        """The calls share one connection. h2load cannot see a gRPC status, so a real client asks first."""
        shape = {"dim": [{"size": size} for size in row.shape]}
        inputs = {self.input.name: {"dtype": 1, "tensor_shape": shape, "tensor_content": row.tobytes()}}
        message = MESSAGES["PredictRequest"](model_spec={"name": "model"}, inputs=inputs).SerializeToString()
        with grpc.insecure_channel(f"127.0.0.1:{self.port}", [("grpc.enable_http_proxy", 0)]) as channel:
            channel.unary_unary(_PREDICT)(message, timeout=60)
        (body := self.folder / "body").write_bytes(len(message).to_bytes(5, "big") + message)
        (log := self.folder / "h2load.log").write_bytes(b"")
        flags = [f"-D{seconds}", f"-m{at_once}", f"-d{body}", f"--log-file={log}"]
        flags += ["-Hcontent-type: application/grpc", "-Hte: trailers"]
        output = _output_of("h2load", *flags, f"http://127.0.0.1:{self.port}{_PREDICT}")
        if not (counts := re.search(r"(\d+) succeeded, 0 failed", output)):
            sys.exit(output)
        return Turn(int(counts[1]), seconds, float(np.percentile(np.loadtxt(log, usecols=2), 99)))


def _output_of(*command: str) -> str:
    first_core = usable_cores()[:1]
    return subprocess.check_output(command, text=True, preexec_fn=lambda: os.sched_setaffinity(0, first_core))
