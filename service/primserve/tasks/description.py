"""Works out which task a model does, without loading its tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from primserve.errors import ModelError
from primserve.formats import folders
from primserve.runtime import TensorInfo
from primserve.tasks.batches import fixed_length
from primserve.tasks.requests import Kind, TaskInfo, TaskRequest, WrongTaskError

if TYPE_CHECKING:
    from primserve.formats.checkpoint import TaskSpec

_PREPARED_INPUTS = {
    "text": {
        "input_ids",
        "token_type_ids",
        "attention_mask",
        "position_ids",
        "lengths",
        "prompt_lengths",
    },
    "image": {"pixel_values"},
}

# What encoders were trained on, unless they say otherwise.
_USUAL_LIMIT = 512


class Description(NamedTuple):
    """All are None for a model that was only ever meant to take tensors."""

    spec: "TaskSpec | None" = None
    info: TaskInfo | None = None
    # Why the model takes only tensors, although its folder suggests more.
    obstacle: str | None = None

    def check(self, request: type[TaskRequest[Any]], subject: str = "the model") -> None:
        if self.info is None:
            reason = self.obstacle or "it has no tokenizer or preprocessor_config.json to suit it"
            raise WrongTaskError(
                f"{subject} takes only tensors, so cannot {request.verb}: {reason}"
            )
        if not self.info.answers(request):
            raise WrongTaskError(
                f"{subject} does {self.info.kind}, but this needs {' or '.join(request.kinds)}"
            )


def _kind(spec: "TaskSpec") -> Kind:
    if spec.modality == "image":
        return "image-embedding" if spec.kind == "embed" else "image-classification"
    if spec.kind == "classify":
        return "reranking" if spec.is_reranker else "text-classification"
    return "embedding" if spec.kind == "embed" else "token-classification"


def _check_inputs(spec: "TaskSpec", inputs: Mapping[str, TensorInfo]) -> None:
    if unknown := sorted(inputs.keys() - _PREPARED_INPUTS[spec.modality]):
        raise ModelError(f"its input {unknown[0]!r} cannot be made from a plain {spec.modality}")
    if spec.modality == "text" and fixed_length(inputs) and "attention_mask" not in inputs:
        raise ModelError("it takes a fixed number of tokens, and has no mask to hide padding")


def _info(
    spec: "TaskSpec", inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> TaskInfo:
    if spec.kind != "generate":
        _check_inputs(spec, {info.name: info for info in inputs})
    width = next(info.shape[-1] for info in outputs if info.name == spec.output)
    if not isinstance(width, int):
        raise ModelError(f"the size of its output {spec.output!r} depends on its input")
    limit, assumed = None, spec.assumed
    if spec.modality == "text":
        fixed = fixed_length({info.name: info for info in inputs})
        if not (limit := min(filter(None, [spec.max_length, fixed]), default=0)):
            limit = _USUAL_LIMIT
            assumed += (f"the folder gives no length limit, so {limit} tokens are assumed",)
    if spec.kind == "generate":
        size = width if spec.pooling else None
        return TaskInfo(
            "generation", limit, dimensions=size, pooling=spec.pooling, assumptions=assumed
        )
    if spec.kind != "embed":
        labels = spec.labels or tuple(f"LABEL_{index}" for index in range(width))
        if len(labels) != width:
            raise ModelError(f"config.json has {len(labels)} labels, but the model has {width}")
        return TaskInfo(_kind(spec), limit, labels, assumptions=assumed)
    return TaskInfo(
        _kind(spec),
        limit,
        dimensions=width,
        pooling=spec.pooling,
        normalized=spec.normalized,
        prompt_names=tuple(spec.prompts),
        default_prompt_name=spec.default_prompt_name,
        assumptions=assumed,
    )


def describe(
    path: Path,
    inputs: Sequence[TensorInfo],
    optional: Sequence[TensorInfo],
    outputs: Sequence[TensorInfo],
) -> Description:
    try:
        if not folders.task_folder(folders.model_file(path)):
            return Description()
        from primserve.formats.checkpoint import read_task  # takes a while to import

        spec = read_task(path, [each.name for each in inputs], [each.name for each in outputs])
        for info in optional if spec else ():
            if info.name in ("attention_mask", "token_type_ids"):
                raise ModelError(f"its input {info.name!r} has a default, which no text would fit")
        return Description(spec, _info(spec, inputs, outputs) if spec else None)
    except ModelError as error:
        return Description(obstacle=str(error))
