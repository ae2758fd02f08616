"""The outputs that answer a task. Checkpoints and ONNX exports get the same ones."""

from contextlib import suppress
from pathlib import Path

from primserve.errors import ModelError
from primserve.formats.checkpoint.modules import EMBEDDING, Modules
from primserve.formats.checkpoint.padded import PaddedSequences
from primserve.formats.checkpoint.settings import Config
from primserve.formats.checkpoint.task import (
    IMAGE_EMBEDDING,
    PIXELS,
    PROMPT_LENGTHS,
    TOKEN_IDS,
    activation_of,
    read_config,
)
from primserve.graph import dims
from primserve.graph.dims import Expr
from primserve.graph.graph import Graph, model_input, name_results
from primserve.graph.ops.cast import widened
from primserve.graph.ops.eltwise import Sigmoid
from primserve.graph.ops.layout import Broadcast, reshape
from primserve.graph.ops.softmax import SoftMax
from primserve.graph.tensor import Tensor, apply, constant

_TEXT_INPUTS = {TOKEN_IDS, "attention_mask", "token_type_ids", "position_ids"}


def _scored(logits: Tensor, config: Config, by_token: bool = False) -> dict[str, Tensor]:
    x, labels = widened(logits), dims.estimate(logits.shape[-1])
    activation = "softmax" if by_token else activation_of(config, labels)
    ops = {"softmax": SoftMax(-1), "sigmoid": Sigmoid()}
    outputs = {"logits": logits, "scores": apply(ops[activation], x) if activation in ops else x}
    if labels == 1 and not by_token:
        outputs["relevance"] = apply(Sigmoid(), x)
    return outputs


def class_outputs(logits: Tensor, config: Config) -> dict[str, Tensor]:
    if (count := len(config.labels())) != logits.shape[-1]:
        raise ModelError(f"id2label has {count} labels, but the model gives {logits.shape[-1]}")
    return _scored(logits, config, config.head == "ForTokenClassification")


def pooled_outputs(pooled: Tensor, modules: Modules, config: Config) -> dict[str, Tensor]:
    result = modules.finish(pooled)
    return _scored(result, config) if modules.logits else {EMBEDDING: result}


def _hidden_state(graph: Graph, modules: Modules) -> Tensor | None:
    """Without a sign that it is an encoder's, an output of three axes could be anything."""
    names = ["last_hidden_state", "token_embeddings", *(graph.outputs if modules.is_listed else ())]
    found = (graph.outputs[name] for name in names if name in graph.outputs and name != "logits")
    return next((each for each in found if each.rank == 3), None)


def _embedding_outputs(graph: Graph, modules: Modules, config: Config) -> dict[str, Tensor]:
    inputs = {each.name: each for each in graph.inputs}
    hidden, ids = _hidden_state(graph, modules), inputs[TOKEN_IDS]
    mask = inputs.get("attention_mask") or apply(Broadcast(ids.shape), constant(1))
    if hidden is None or mask.rank != 2:
        return {}
    sequences, more = PaddedSequences.of(mask), []
    if not modules.pooling.include_prompt:
        batch = mask.shape[0].text if isinstance(mask.shape[0], Expr) else mask.shape[0]
        more = [model_input(PROMPT_LENGTHS, "s32", [batch])]
        sequences = sequences.without_prompts(*more)
    outputs = pooled_outputs(modules.pooling.pool(widened(hidden), sequences), modules, config)
    graph.inputs += more
    return outputs


def _task_outputs(graph: Graph, folder: Path, is_text: bool) -> dict[str, Tensor]:
    config, logits = read_config(folder), graph.outputs.get("logits")
    by_token = config.head == "ForTokenClassification"
    if logits and logits.rank == 2 + by_token and (config.head or not is_text):
        return _scored(logits, config, by_token)
    if is_text:
        return _embedding_outputs(graph, Modules.of(folder, config), config)
    if pooled := graph.outputs.get("image_embeds") or graph.outputs.get("pooler_output"):
        shape = (*pooled.shape[:1], dims.product(pooled.shape[1:]))
        return {IMAGE_EMBEDDING: reshape(widened(pooled), shape)}
    return {}


def add_task_outputs(graph: Graph, folder: Path) -> None:
    """Adds to an ONNX export what its folder says comes after it. Its own outputs stay."""
    inputs = {each.name for each in graph.inputs}
    is_text = TOKEN_IDS in inputs and inputs <= _TEXT_INPUTS
    if not (is_text or inputs == {PIXELS}) or EMBEDDING in graph.outputs:
        return
    # An export is of use as a model of tensors alone. `read_task` tells why it has no task.
    with suppress(ModelError):
        for name, tensor in _task_outputs(graph, folder, is_text).items():
            name_results(name, graph.outputs.setdefault(name, tensor))
