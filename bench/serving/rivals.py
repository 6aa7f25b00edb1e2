"""The servers that `fastinfer serve` is measured against:  python -m bench.serving.rivals NAME PORT MODEL"""

import asyncio
import sys
from collections.abc import Callable
from typing import Any

_CONSTANT = b'{"predictions":[[0.5]]}'


async def uvicorn_constant(scope: Any, receive: Any, send: Any) -> None:
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_CONSTANT))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": _CONSTANT})


async def empty_grpc(port: str) -> None:
    import grpc

    async def predict(request: bytes, context: object) -> bytes:
        return b""

    server, methods = grpc.aio.server(), {"Predict": grpc.unary_unary_rpc_method_handler(predict)}
    service = grpc.method_handlers_generic_handler("tensorflow.serving.PredictionService", methods)
    server.add_generic_rpc_handlers([service])
    server.add_insecure_port(f"127.0.0.1:{port}")
    await server.start()
    await asyncio.Future()


def fastapi_application(run: Callable[[Any], Any]) -> Any:
    """At its quickest: on the event loop, and without validation."""
    import numpy as np
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    async def predict(request: Request) -> JSONResponse:
        results = run(np.array((await request.json())["instances"], "float32"))
        outputs = results if isinstance(results, list | tuple) else [results]
        return JSONResponse({"predictions": [y.tolist() for y in outputs]})

    application = FastAPI()
    application.add_api_route("/v1/models/model:predict", predict, methods=["POST"])
    return application


def _application(name: str, model: str) -> Any:
    if name == "keras":
        import keras

        return fastapi_application(keras.saving.load_model(model).predict_on_batch)
    import fastinfer

    return fastapi_application(fastinfer.load(model).predict) if name == "fastapi" else uvicorn_constant


def main(name: str, port: str, model: str) -> None:
    import uvicorn
    import uvloop

    if name == "grpc":
        uvloop.run(empty_grpc(port))
        return
    uvicorn.run(
        _application(name, model),
        port=int(port),
        loop="uvloop",
        http="httptools",
        lifespan="off",
        log_level="error",
        proxy_headers=False,
        access_log=False,
        server_header=False,
        date_header=False,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
