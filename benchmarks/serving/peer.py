"""The fastest Python peer that we found: an async FastAPI route with orjson around ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnxruntime
import orjson
import typer
import uvicorn
from fastapi import FastAPI, Request, Response

_DTYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64}


def main(model: Path, port: int = 8000) -> None:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    dtypes = {each.name: _DTYPES[each.type] for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    app = FastAPI()

    @app.post(f"/models/{model.stem}/infer")
    async def infer(request: Request) -> Response:
        given = orjson.loads(await request.body())["inputs"]
        inputs = {name: np.array(given[name], dtype) for name, dtype in dtypes.items()}
        outputs = dict(zip(names, session.run(None, inputs), strict=True))
        body = orjson.dumps({"outputs": outputs}, option=orjson.OPT_SERIALIZE_NUMPY)
        return Response(body, media_type="application/json")

    app.add_api_route("/v2/health/ready", lambda: {"ready": True})
    uvicorn.run(app, port=port, loop="uvloop", http="httptools", access_log=False)


if __name__ == "__main__":
    typer.run(main)
