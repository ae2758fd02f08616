"""Finds all that keeps an ONNX model from loading, where an import stops at the first."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.onnx import importer
from primserve.formats.onnx.body import all_nodes, operator_of
from primserve.formats.onnx.file import OnnxFile, dtype_of
from primserve.formats.onnx.inputs import named_inputs
from primserve.formats.onnx.node import Converter, Node
from primserve.formats.onnx.schema import messages
from primserve.formats.onnx.scope import TooComplexError, new_input
from primserve.graph.tensor import Tensor, constant

_FLOAT = messages.TensorProto.FLOAT


class _Survey:
    """Goes on past each obstacle, with stand-ins for the values that it could not compute."""

    def __init__(self) -> None:
        self.types = Counter[str]()
        # Each once, though a node may be converted for several cases: its name, and the obstacle.
        self.found: dict[tuple[str, str], None] = {}
        # The values that depend on a stand-in, whose types and shapes are only guesses.
        self._guessed: set[str] = set()

    def replace_types(self, file: OnnxFile) -> None:
        """Makes floats of the inputs, outputs and initializers whose types we lack."""
        graph = file.model.graph
        for info in (*graph.input, *graph.output):
            declared = info.type.tensor_type
            if declared.elem_type and not self._has_type(info.name, declared.elem_type):
                declared.elem_type = _FLOAT
        nested = (each.g for node in all_nodes(graph.node) for each in node.attribute)
        stored = [proto for proto, _ in file.initializers.values()]
        for proto in (*stored, *(each for inner in nested for each in inner.initializer)):
            if not self._has_type(proto.name, proto.data_type):
                proto.CopyFrom(
                    messages.TensorProto(name=proto.name, data_type=_FLOAT, float_data=[1])
                )
                if proto.name in file.initializers:
                    file.initializers[proto.name] = proto, None

    def _has_type(self, name: str, code: int) -> bool:
        try:
            dtype_of(code)
        except UnsupportedError as error:
            self.types[str(error)] += 1
            self._guessed.add(name)
            return False
        return True

    def forgiving(self, convert: Converter | None) -> Converter:
        def forgive(node: Node) -> Tensor | Sequence[Tensor]:
            if not self._guessed.isdisjoint(node.proto.input):
                self._guessed.update(filter(None, node.proto.output))
            results = convert and self._attempt(convert, node)
            node.ignore(*(each.name for each in node.proto.attribute))
            given = [each for each in map(node.optional, range(node.input_count)) if each]
            if results:
                return results
            self._guessed.update(filter(None, node.proto.output))
            like = given[0] if given else constant(np.float32(1))
            return [new_input(like, name) for name in node.proto.output]

        return forgive

    def _attempt(self, convert: Converter, node: Node) -> Tensor | Sequence[Tensor] | None:
        """After an error that names an attribute, it tries again without that one."""
        names = [each.name for each in node.proto.attribute]
        while True:
            try:
                results = convert(node)
                node.refuse_unread()
                return results
            except TooComplexError:
                raise
            except ModelError as error:
                words = re.findall(r"\w+", message := str(error))
                culprit = next((each for each in names if each in words), None)
                is_lack = isinstance(error, UnsupportedError)
                if not is_lack and node.scope.parent and not self._guessed:
                    raise  # which may only rule out one of the cases that are being tried
                is_sure = self._guessed.isdisjoint(node.proto.input)
                if is_sure or (is_lack and (culprit or words[:1] == ["type"])):
                    obstacle = f"{operator_of(node.proto)} ({message})"
                    self.found[node.proto.output[0], obstacle] = None
                if not culprit or not is_lack:
                    return None
                names.remove(culprit)
                node.drop_attribute(culprit)
                self._guessed.update(filter(None, node.proto.output))


def list_obstacles(path: Path) -> tuple[int, Counter[str]]:
    """How many nodes we cannot convert, and how often each operator, attribute or type is why."""
    file, survey = OnnxFile(path), _Survey()
    missing = Counter(name for name, is_known in importer.operators(file.model) if not is_known)
    survey.replace_types(file)
    with suppress(ModelError):  # which loading the model will report
        constants = importer.initializers(file)
        importer.convert(file, constants, named_inputs(file.model, constants), survey.forgiving)
    nodes = missing.total() + len({name for name, _ in survey.found})
    return nodes, missing + Counter(obstacle for _, obstacle in survey.found) + survey.types
