"""Starts the real server, and talks plain HTTP to it."""

import http.client
import json
import socket
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import Popen

from bench.serving.process import free_port, running

NO_PROXY = [("grpc.enable_http_proxy", 0)]  # gRPC would send even loopback calls to $http_proxy


@dataclass
class Server:
    process: Popen
    port: int
    grpc_port: int
    log: Path

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60))

    def send(self, data):
        """A connection on which these bytes were sent."""
        client = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        client.sendall(data)
        return client

    def request(self, method, path, body=None, headers=None):
        with self.connect() as connection:
            with suppress(BrokenPipeError, ConnectionResetError):  # a refusal may come before all is sent
                connection.request(
                    method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {}
                )
            reply = connection.getresponse()
            is_json = reply.getheader("content-type") == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read()

    def get(self, path):
        return self.request("GET", path)

    def predict(self, model, body, **headers):
        named = {key.replace("_", "-"): value for key, value in headers.items()}
        return self.request("POST", f"/v1/models/{model}:predict", body, named)


@contextmanager
def serving(folder, *flags):
    port, grpc_port, log = free_port(), free_port(), Path(folder) / "server.log"
    command = ["-m", "fastinfer", "serve", f"--rest_api_port={port}", f"--port={grpc_port}", *map(str, flags)]
    with log.open("wb") as file, running(command, port, file) as process:
        yield Server(process, port, grpc_port, log)


def grpc_predict(channel, model, inputs, **fields):
    import tensorflow as tf
    from tensorflow_serving.apis import predict_pb2, prediction_service_pb2_grpc

    tensors = {name: x if isinstance(x, dict) else tf.make_tensor_proto(x) for name, x in inputs.items()}
    spec = {"name": model, **fields.pop("spec", {})}
    request = predict_pb2.PredictRequest(model_spec=spec, inputs=tensors, **fields)
    return prediction_service_pb2_grpc.PredictionServiceStub(channel).Predict(request, timeout=60)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def save_version(model, base, version, suffix="keras"):
    folder = Path(base) / str(version)
    folder.mkdir(parents=True, exist_ok=True)
    model.save(str(folder / f"model.{suffix}"))
    return folder / f"model.{suffix}"


def scaler(keras, factor):
    """A model that multiplies its one number."""
    return keras.Sequential([keras.Input((1,), name="x"), keras.layers.Rescaling(factor)])
