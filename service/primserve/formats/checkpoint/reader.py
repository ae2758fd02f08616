"""Builds the graph of a checkpoint: its family's encoder, and what its task puts after that."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from primserve.errors import UnsupportedError
from primserve.formats.checkpoint.decoder import Decoder
from primserve.formats.checkpoint.families import FAMILIES
from primserve.formats.checkpoint.family import Family, ImageFamily, TextFamily
from primserve.formats.checkpoint.modules import EMBEDDING, Modules
from primserve.formats.checkpoint.outputs import class_outputs, pooled_outputs
from primserve.formats.checkpoint.sequences import PackedText
from primserve.formats.checkpoint.settings import Config
from primserve.formats.checkpoint.task import IMAGE_EMBEDDING, PROMPT_LENGTHS
from primserve.formats.checkpoint.weights import Weights
from primserve.formats.network_schema import validate
from primserve.formats.ordering import check_op_count
from primserve.graph.graph import Graph, name_results


def read_family(document: Any) -> Family:
    model_type = validate(TypeAdapter(Config), document).model_type
    if model_type not in FAMILIES:
        fault = (
            f"the model_type {model_type!r:.200} is not supported"
            if model_type
            else "it has no model_type"
        )
        raise UnsupportedError(
            f"{fault}. Checkpoints of {', '.join(FAMILIES)} load as they are, "
            "and any other as an ONNX file in the same folder"
        )
    family = validate(TypeAdapter(FAMILIES[model_type]), document)
    family.check()
    return family


def _text_graph(family: TextFamily, folder: Path, load: Callable[[], Weights]) -> Graph:
    modules, text = Modules.of(folder, family), PackedText()
    # With a Pooling module, the library loads the bare encoder, whatever head was saved.
    if not modules.is_listed:
        family.check_architecture()
    weights, pooling = load(), modules.pooling
    if isinstance(family, Decoder) and family.generates and not modules.is_listed:
        step, logits, hidden = family.decode(weights)
        return Graph(step.inputs, {"logits": logits, EMBEDDING: hidden})
    if family.head and not modules.is_listed:
        by_token = family.head == "ForTokenClassification"
        logits = (family.classify_tokens if by_token else family.classify)(weights, text)
        return Graph(text.inputs, class_outputs(logits, family))
    sequences = text.sequences
    if not pooling.include_prompt:
        sequences = sequences.without_prompts(text.add_input(PROMPT_LENGTHS, "sequences"))
    if pooling.modes == ("cls",):
        pooled = family.encode(weights, text, sequences.first_rows())
    elif pooling.modes == ("lasttoken",):
        pooled = family.encode(weights, text, sequences.last_rows())
    else:
        pooled = pooling.pool(family.encode(weights, text), sequences)
    return Graph(text.inputs, pooled_outputs(pooled, modules, family))


def _image_graph(family: ImageFamily, load: Callable[[], Weights]) -> Graph:
    family.check_architecture()
    weights, pixels = load(), family.pixels()
    features = family.encode(weights, pixels)
    if not family.head:
        return Graph([pixels], {IMAGE_EMBEDDING: features})
    logits = weights[family.classifier_module].linear(features)
    return Graph([pixels], class_outputs(logits, family))


def build(family: Family, folder: Path, load: Callable[[], Weights], max_ops: int | None) -> Graph:
    """`load` is called once the settings have passed, since their faults say more."""
    if isinstance(family, TextFamily):
        graph = _text_graph(family, folder, load)
    else:
        assert isinstance(family, ImageFamily)
        graph = _image_graph(family, load)
    for name, tensor in graph.outputs.items():
        name_results(name, tensor)
    check_op_count(len(op_names(graph)), max_ops)
    return graph


def read(path: Path, document: Any, max_ops: int | None) -> Graph:
    return build(read_family(document), path.parent, partial(Weights.of, path.parent), max_ops)


def op_names(graph: Graph) -> list[str]:
    return [str(each.op) for each in graph.tensors() if each.inputs]


def list_ops(path: Path, document: Any) -> list[tuple[str, bool]]:
    return [(name, True) for name in op_names(read(path, document, None))]
