"""Asks a server through a client, and prints the results:  clients.py kserve|triton PORT GRPC_PORT MODEL

The rows come on standard input, as JSON. The clients hold back protobuf, and cannot share a process.
"""

import asyncio
import json
import sys

import numpy as np


def with_triton(package, port, model, x):
    with package.InferenceServerClient(f"127.0.0.1:{port}") as client:
        assert client.is_server_live() and client.is_server_ready() and client.is_model_ready(model)
        as_dict = {"as_json": True} if package.__name__.endswith("grpc") else {}
        assert client.get_server_metadata(**as_dict)["name"] == "fastinfer"
        metadata = client.get_model_metadata(model, **as_dict)
        tensor = package.InferInput(metadata["inputs"][0]["name"], x.shape, "FP32").set_data_from_numpy(x)
        return client.infer(model, [tensor]).as_numpy(metadata["outputs"][0]["name"]).tolist()


def kserve_request(model, x, is_binary):
    import kserve

    tensor = kserve.InferInput("x", list(x.shape), "FP32")
    tensor.set_data_from_numpy(x, binary_data=is_binary)
    return kserve.InferRequest(model, [tensor], request_id="7")


async def with_kserve(port, grpc_port, model, x):
    import kserve

    url, found = f"http://127.0.0.1:{port}", {}
    async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1")) as client:
        assert await client.is_server_live(url) and await client.is_model_ready(url, model)
        found["kserve v1"] = (await client.infer(url, {"instances": x.tolist()}, model))["predictions"]
    for is_binary in (False, True):
        async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
            assert await client.is_server_live(url) and await client.is_server_ready(url)
            assert await client.is_model_ready(url, model)
            reply = await client.infer(url, kserve_request(model, x, is_binary), model)
            found[f"kserve v2 {is_binary}"] = reply.outputs[0].as_numpy().tolist()
        async with kserve.InferenceGRPCClient(f"127.0.0.1:{grpc_port}") as client:
            assert await client.is_server_live() and await client.is_server_ready()
            assert await client.is_model_ready(model)
            reply = await client.infer(kserve_request(model, x, is_binary))
            found[f"kserve gRPC {is_binary}"] = reply.outputs[0].as_numpy().tolist()
    return found


def main(client, port, grpc_port, model):
    x = np.array(json.load(sys.stdin), "float32")
    if client == "kserve":
        found = asyncio.run(with_kserve(port, grpc_port, model, x))
    else:
        from tritonclient import grpc, http

        found = {"HTTP": with_triton(http, port, model, x), "gRPC": with_triton(grpc, grpc_port, model, x)}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
