"""Real models against ONNX Runtime at several sizes: in process, saved as JSON, and over HTTP.

    python -m benchmarks.accuracy

Prints the largest difference as a share of the largest output. Fails above the tolerance, or if a
model reaches a reference kernel.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.request import urlopen

import numpy as np
import onnxruntime

import primserve
from benchmarks import zoo
from benchmarks.compare import TOLERANCE
from benchmarks.serving import servers
from primserve import formats
from primserve.formats.saving import write_network

_IMAGES = [(1,), (2,), (5,)]
_TEXTS = [(1, 1), (1, 16), (3, 37), (8, 128), (2, 512)]
SIZES: dict[str, Any] = {
    "resnet-18": _IMAGES,
    "resnet-50": _IMAGES,
    "minilm": _TEXTS,
    "distilbert": _TEXTS,
}


def _post(url: str, inputs: dict[str, Any]) -> dict[str, Any]:
    body = json.dumps({"inputs": {name: array.tolist() for name, array in inputs.items()}})
    with urlopen(url, body.encode()) as reply:
        return dict(json.load(reply)["outputs"])


def _check(name: str, folder: Path) -> bool:
    path, passed = zoo.fetch(name), True
    model, peer = primserve.load(path), onnxruntime.InferenceSession(path)
    saved = primserve.load(write_network(formats.read(path), folder))
    with servers.start(servers.tool("primserve"), "serve", path) as server:
        url = f"{server.url}/models/{path.stem}/infer"
        for size in SIZES[name]:
            inputs = zoo.sample_inputs(name, size, padded=size[0] > 1)
            (expected,) = peer.run(None, inputs)
            answers = [model.run(inputs), saved.run(inputs), _post(url, inputs)]
            errors = [
                np.abs(y - expected).max() / np.abs(expected).max()
                for a in answers
                for y in a.values()
            ]
            references = sum(s.implementation == "ref:any" for s in model.profile(inputs, 1))
            print(name, size, *(f"{error:.1e}" for error in errors), f"{references} references")
            passed &= all(error <= TOLERANCE for error in errors) and not references
    return passed


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        if not all([_check(name, Path(scratch) / name) for name in SIZES]):  # noqa: C419
            raise SystemExit("failed")
