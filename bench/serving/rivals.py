"""The servers that `fastinfer serve` is measured against:  python -m bench.serving.rivals NAME PORT MODEL"""

import sys
from pathlib import Path
from typing import Any

_CONSTANT = b'{"predictions":[[0.5]]}'


async def granian_constant(scope: Any, protocol: Any) -> None:
    if scope.method == "POST":
        await protocol()
    protocol.response_bytes(200, [("content-type", "application/json")], _CONSTANT)


async def uvicorn_constant(scope: Any, receive: Any, send: Any) -> None:
    while (await receive()).get("more_body"):
        pass
    headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(_CONSTANT))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": _CONSTANT})


def _load_constant() -> Any:
    from fastinfer.serve.worker import tune_interpreter

    tune_interpreter()
    return granian_constant


def keras_application(path: str) -> Any:
    """At its quickest: on the event loop, and without validation."""
    import keras
    import numpy as np
    from fastapi import FastAPI, Request
    from fastapi.responses import JSONResponse

    model, application = keras.saving.load_model(path), FastAPI()

    async def predict(request: Request) -> JSONResponse:
        results = model.predict_on_batch(np.array((await request.json())["instances"], "float32"))
        return JSONResponse({"predictions": [y.tolist() for y in keras.tree.flatten(results)]})

    application.add_api_route("/v1/models/model:predict", predict, methods=["POST"])
    return application


def main(name: str, port: str, model: str) -> None:
    if name == "granian":
        from fastinfer.serve.launch import Http, http_server

        http_server(Http("127.0.0.1", int(port)), 1, 30, Path()).serve(
            None, _load_constant, wrap_loader=False
        )
        return
    import uvicorn

    application = keras_application(model) if name == "keras" else uvicorn_constant
    uvicorn.run(
        application,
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
