"""What a model's folder says about its task."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.families import FAMILIES
from primserve.formats.checkpoint.family import Family
from primserve.formats.checkpoint.layers import activation_name
from primserve.formats.checkpoint.modules import EMBEDDING, Modules
from primserve.formats.checkpoint.sequences import KV_CACHE
from primserve.formats.checkpoint.settings import Config, Count, Settings, read_settings, require
from primserve.formats.folders import CONFIG_FILE, holds, model_file, task_folder
from primserve.graph.graph import blame, model_input

Activation = Literal["softmax", "sigmoid", "identity"]

IMAGE_EMBEDDING = "image_embedding"
TOKEN_IDS, PIXELS, PROMPT_LENGTHS = "input_ids", "pixel_values", "prompt_lengths"

# Early releases of sentence-transformers named this file after the family.
_ENCODER_FILES = [
    f"sentence_{each}_config.json"
    for each in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Its settings that override the model's or the tokenizer's, and those of multi-vector models.
_OVERRIDES = (
    *("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs"),
    *("query_length", "document_length", "query_expansion"),
)
# A tokenizer that has no limit saves 1e30 for it.
_NO_LIMIT = 2**31


@dataclass(frozen=True)
class TaskSpec:
    kind: Literal["embed", "classify", "classify_tokens", "generate"]
    modality: Literal["text", "image"]
    # Holds the tokenizer's or the preprocessor's files. A GGUF file is its own folder.
    folder: Path
    # The model's output that answers the task.
    output: str
    # Whether texts go in end to end with their `lengths`, rather than padded.
    is_packed: bool = False
    labels: tuple[str, ...] = ()
    # What the graph makes `scores` with, from `logits`.
    activation: Activation = "identity"
    # What sentence-transformers' CrossEncoder applies to the logits.
    cross_encoder_activation: Literal["sigmoid", "identity"] = "identity"
    # In tokens, with the special ones. None if the folder does not say.
    max_length: int | None = None
    lower_case: bool = False
    pad_id: int | None = None
    pooling: tuple[str, ...] = ()
    include_prompt: bool = True
    normalized: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    similarity: str = "cosine"
    # A sentence for each thing that the folder left unsaid.
    assumed: tuple[str, ...] = ()

    @property
    def is_reranker(self) -> bool:
        return (self.modality, self.kind, len(self.labels)) == ("text", "classify", 1)


class _Modality(Settings):
    method: str = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] = "last_hidden_state"


class _EncoderSettings(Settings):
    max_seq_length: Count | None = None
    do_lower_case: bool | None = None
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: dict[str, _Modality] | None = None

    model_config = ConfigDict(extra="allow")

    def check(self) -> None:
        require(self, **{key: None for key in _OVERRIDES if hasattr(self, key)})
        modalities = self.modality_config or {}
        if "message" in modalities:
            raise UnsupportedError(
                "the setting modality_config.message, which puts each text through the chat "
                "template, is not supported"
            )
        require(modalities.get("text", _Modality()), method="forward")


class _TokenizerSettings(Settings):
    model_max_length: Annotated[float, Field(gt=0)] | None = None


class _LibrarySettings(Settings):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    similarity_fn_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Any = None


def read_config(folder: Path) -> Config:
    """As its family reads it, where we know that."""
    config = read_settings(folder, CONFIG_FILE, Config, missing={})
    family = FAMILIES.get(config.model_type)
    return read_settings(folder, CONFIG_FILE, family) if family else config


def is_of_a_known_family(folder: Path) -> bool:
    config = read_config(folder)
    try:
        if isinstance(config, Family):
            config.check()
            if not holds(folder, "modules.json"):
                config.check_architecture()
    except UnsupportedError:
        return False
    return isinstance(config, Family)


def activation_of(config: Config, labels: int) -> Activation:
    if config.problem_type == "regression":
        return "identity"
    is_independent = config.problem_type == "multi_label_classification" or labels == 1
    return "sigmoid" if is_independent else "softmax"


def _cross_encoder_activation(
    config: Config, library: _LibrarySettings, labels: int
) -> Literal["sigmoid", "identity"]:
    named = (
        library.activation_fn
        or (config.sentence_transformers and config.sentence_transformers.activation_fn)
        or config.sbert_ce_default_activation_function
        or ("sigmoid" if labels == 1 else "identity")
    )
    if activation_name(named) not in ("sigmoid", "identity"):
        raise UnsupportedError(f"a cross-encoder's activation cannot be {named!r}")
    return "sigmoid" if activation_name(named) == "sigmoid" else "identity"


def _with_text_settings(spec: TaskSpec, config: Config) -> TaskSpec:
    folder = spec.folder
    name = next((each for each in _ENCODER_FILES if holds(folder, each)), _ENCODER_FILES[0])
    encoder = read_settings(folder, name, _EncoderSettings, missing={})
    with blame(name):
        encoder.check()
    tokenizer = read_settings(folder, "tokenizer_config.json", _TokenizerSettings, missing={})
    name = "config_sentence_transformers.json"
    library = read_settings(folder, name, _LibrarySettings, missing={})
    prompts = {key: prompt or "" for key, prompt in (library.prompts or {}).items()}
    with blame(name):
        require(library, truncate_dim=None)
        if library.default_prompt_name not in (None, *prompts):
            raise ModelError(
                f"there is no prompt {library.default_prompt_name!r} to be the default"
            )
    limits = (encoder.max_seq_length or tokenizer.model_max_length, config.usable_positions())
    return replace(
        spec,
        max_length=min((int(each) for each in limits if each and each < _NO_LIMIT), default=None),
        lower_case=bool(encoder.do_lower_case),
        pad_id=config.pad_token_id,
        prompts=prompts,
        default_prompt_name=library.default_prompt_name,
        similarity=library.similarity_fn_name or "cosine",
        cross_encoder_activation=_cross_encoder_activation(config, library, len(spec.labels)),
    )


def _with_labels(spec: TaskSpec, config: Config, modules: Modules, is_single: bool) -> TaskSpec:
    with blame(CONFIG_FILE):
        # An export may have any number of labels that its folder does not name.
        labels = config.labels() if config.id2label or spec.is_packed else ()
    if (count := modules.logits or is_single) and count != len(labels):
        labels = Config(num_labels=count).labels()
    by_token = config.head == "ForTokenClassification" and not modules.logits
    return replace(
        spec,
        kind="classify_tokens" if by_token else "classify",
        output="scores",
        labels=labels,
        activation="softmax" if by_token else activation_of(config, len(labels)),
    )


def _with_pooling(spec: TaskSpec, modules: Modules) -> TaskSpec:
    modes = modules.pooling.modes
    assumed = f"the folder has no modules.json with a Pooling, so {modes[0]} pooling is assumed"
    return replace(
        spec,
        pooling=modes,
        normalized=modules.normalizes,
        assumed=() if modules.is_listed else (assumed,),
    )


def read_task(path: Path, inputs: Collection[str], outputs: Collection[str]) -> TaskSpec | None:
    """The task of the model at `path`, which has these inputs and outputs. None if it has none."""
    if not {TOKEN_IDS, PIXELS} & {*inputs} or (folder := task_folder(model_file(path))) is None:
        return None
    config = read_config(folder)
    modules = Modules.of(folder, config)
    if TOKEN_IDS in inputs:
        spec = TaskSpec("embed", "text", folder, EMBEDDING, is_packed="lengths" in inputs)
    else:
        spec = TaskSpec("embed", "image", folder, IMAGE_EMBEDDING)
    if KV_CACHE in inputs:
        # A decoder's tokenizer often states a limit that is not the model's.
        spec = replace(spec, kind="generate", max_length=config.usable_positions())
        embeds = EMBEDDING in outputs
        return replace(spec, pooling=("lasttoken",)) if embeds else replace(spec, output="logits")
    if "logits" in outputs and "scores" in outputs:
        spec = _with_labels(spec, config, modules, "relevance" in outputs)
    elif spec.output not in outputs:
        # If a module is why an export was given no task, this fails as it did then.
        modules.finish(model_input("pooled", "f32", ["sequences", "width"]))
        return None
    if spec.modality == "image":
        return spec
    spec = _with_text_settings(
        _with_pooling(spec, modules) if spec.kind == "embed" else spec, config
    )
    if (
        not modules.pooling.include_prompt
        and PROMPT_LENGTHS not in inputs
        and any(spec.prompts.values())
    ):
        raise UnsupportedError("include_prompt is false, but the export's own pooling includes it")
    return replace(spec, include_prompt=PROMPT_LENGTHS not in inputs)
