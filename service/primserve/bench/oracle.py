"""Another engine's answers, from a process of its own, whose crash cannot end ours.

Run as a script, it reads pickled questions on standard input, and answers on standard output.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np

# "plain" is ONNX Runtime as people use it. "portable" is ourselves without vector instructions.
Setting = Literal["plain", "unoptimised", "dithered", "portable"]
Arrays = dict[str, Any]

# Up to half a step of an 8-bit grid, at its ends. That draws new rounding errors of the usual size.
_DITHER = 2**-9
# ONNX Runtime has no random operators at opset 22, so the noise is the sine of an activation times
# a large number, which is a further input. This amplitude gives it the power of uniform noise.
_AMPLITUDE, _FREQUENCY = _DITHER * (2 / 3) ** 0.5, "dither/frequency"


class OracleError(Exception):
    """The other engine could not run the model."""


class Oracle:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            with suppress(BrokenPipeError), process:
                pass

    def run(self, inputs: Mapping[str, Any], setting: Setting) -> Arrays:
        command, pipe = [sys.executable, "-P", __file__, str(self._path)], subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            command, stdin=pipe, stdout=pipe
        )
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump((setting, dict(inputs)), process.stdin)
            process.stdin.flush()
            answer: Arrays | str = pickle.load(process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.__exit__()
            raise OracleError("it crashed") from None
        if isinstance(answer, str):
            raise OracleError(answer)
        return answer


def _shaking(source: str, shaken: str, onnx: Any, opset: int) -> list[Any]:
    node, f32 = onnx.helper.make_node, onnx.TensorProto.FLOAT
    x, angle, sine, size, noise, typed, change = (f"{shaken}{index}" for index in range(7))
    return [
        node("Cast", [source], [x], to=f32),
        node("Mul", [x, _FREQUENCY], [angle]),
        node("Sin", [angle], [sine]),
        node("Constant", [], [size], value=onnx.helper.make_tensor(size, f32, [], [_AMPLITUDE])),
        node("Mul", [sine, size], [noise]),
        node("CastLike", [noise, source], [typed])
        if opset >= 15
        else node("Identity", [noise], [typed]),
        node("Mul", [source, typed], [change]),
        node("Add", [source, change], [shaken]),
    ]


def _dither(graph: Any, onnx: Any, opset: int) -> None:
    """Shakes each activation slightly, just before it is rounded to integers."""
    weights, nodes = {each.name for each in graph.initializer}, []
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _dither(attribute.g, onnx, opset)
        rounds = node.op_type.startswith(("QuantizeLinear", "DynamicQuantize")) or any(
            each.name == "accuracy_level" and each.i > 1 for each in node.attribute
        )
        if rounds and node.input[0] not in weights:
            nodes += _shaking(node.input[0], shaken := f"{node.output[0]}/dither", onnx, opset)
            node.input[0] = shaken
        nodes.append(type(node).FromString(node.SerializeToString()))
    del graph.node[:]
    graph.node.extend(nodes)


def _as_array(value: Any) -> Any:
    """ZipMap's dictionaries become the table that we give in their place."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return {label: np.array([row[label] for row in value], np.float32) for label in value[0]}
    return value


@cache
def _engine(path: str, setting: Setting) -> Callable[[Arrays], Arrays]:
    if setting == "portable":
        os.environ["PRIMSERVE_MAX_ISA"] = "portable"
        run: Callable[[Arrays], Arrays] = import_module("primserve").load(path).run
        return run
    library = import_module("onnxruntime")
    library.disable_telemetry_events()
    options, model = library.SessionOptions(), path
    options.log_severity_level = 4  # its failures are raised too
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # Without this, its int8 sums saturate on CPUs that lack VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    if setting == "unoptimised":
        options.graph_optimization_level = library.GraphOptimizationLevel.ORT_DISABLE_ALL
    if setting == "dithered":
        onnx = import_module("onnx")
        proto = onnx.load(path, load_external_data=False)
        opset = max(each.version for each in proto.opset_import if each.domain in ("", "ai.onnx"))
        _dither(proto.graph, onnx, opset)
        frequency = onnx.helper.make_tensor_value_info(_FREQUENCY, onnx.TensorProto.FLOAT, [])
        proto.graph.input.append(frequency)
        model, key = proto.SerializeToString(), "model_external_initializers_file_folder_path"
        options.add_session_config_entry(f"session.{key}", str(Path(path).parent))
    session = library.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    taken = {each.name for each in (*session.get_inputs(), *session.get_overridable_initializers())}
    names = [each.name for each in session.get_outputs()]

    random = np.random.default_rng(0)

    def answer(inputs: Arrays) -> Arrays:
        inputs = inputs | {_FREQUENCY: np.array(random.uniform(1e5, 2e5), np.float32)}
        outputs = session.run(None, {name: inputs[name] for name in taken & inputs.keys()})
        return dict(zip(names, map(_as_array, outputs), strict=True))

    return answer


def main(path: str) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must not pass for an answer
    while True:
        try:
            setting, inputs = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        answer: Arrays | str
        try:
            answer = _engine(path, setting)(inputs)
        except Exception as error:  # its exceptions have no base of their own
            answer = " ".join(str(error).split())
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    main(sys.argv[1])
