"""One engine in a process of its own: worker.py ENGINE MODEL THREADS FPMATH IN.npz OUT.npz

It is run as a script, so that a peer's process holds nothing of primserve. It answers on standard
output with lines of JSON: first its load figures, then latencies for each duration that it reads.
"""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, Any]
Run = Callable[[], list[Any]]


def _primserve(library: Any, path: str, threads: int, inputs: Arrays, **options: str) -> Run:
    model = library.load(path, threads, **options)
    return lambda: list(model.run(inputs).values())


def _onnxruntime(library: Any, path: str, threads: int, inputs: Arrays) -> Run:
    library.disable_telemetry_events()
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: list(session.run(None, inputs))


def _openvino(library: Any, path: str, threads: int, inputs: Arrays) -> Run:
    core = library.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})  # its best case
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())


LOADERS: dict[str, Callable[..., Run]] = {
    "primserve": _primserve,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}


def latencies(run: Callable[[], object], seconds: float) -> list[float]:
    """Times `run` for about `seconds`, and at least three times, after one warm-up run."""
    run()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times


def _storable(output: Any) -> Any:
    """Strings as text of a fixed width, and the list of maps that a ZipMap gives as a table."""
    if isinstance(output, list) and output and isinstance(output[0], dict):
        return np.array([list(each.values()) for each in output], np.float32)
    return output.astype(str) if getattr(output, "dtype", None) == np.dtype(object) else output


def _peak_bytes() -> int:
    # On Linux, getrusage would count the parent's memory from before the exec.
    if sys.platform != "linux":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def main(
    engine: str, path: str, threads: str, fpmath: str, inputs_file: str, outputs_file: str
) -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever an engine prints must not pass for an answer
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    inputs = {
        name: array.astype(object) if array.dtype.kind == "U" else array
        for name, array in np.load(inputs_file).items()
    }
    start = time.perf_counter()
    library = import_module(engine)
    imported = time.perf_counter()
    run = LOADERS[engine](
        library, path, int(threads), inputs, **({} if fpmath == "f32" else {"fpmath": fpmath})
    )
    outputs = run()
    figures = {"import_seconds": imported - start, "load_seconds": time.perf_counter() - imported}
    np.savez(outputs_file, *map(_storable, outputs))
    print(json.dumps({"version": library.__version__, **figures}), file=answers)
    for line in sys.stdin:
        print(json.dumps([latencies(run, float(line)), _peak_bytes()]), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
