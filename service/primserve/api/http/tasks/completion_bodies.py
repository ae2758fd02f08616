"""The bodies of OpenAI's two routes that generate text."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SkipValidation, ValidationInfo, field_validator

from primserve.api.http.tasks.fields import Count, TaskBody
from primserve.tasks.generation.decoding import MOST_ALTERNATIVES, MOST_CHOICES
from primserve.tasks.generation.messages import Messages, ToolChoice, Tools
from primserve.tasks.generation.requests import Generate

Integer = Annotated[int, Field(strict=True)]
Number = Annotated[float, Field(strict=True)]
Alternatives = Annotated[Integer, Field(ge=0, le=MOST_ALTERNATIVES)]
Ignored = Annotated[Any, Field(description="Ignored, since it changes no answer")]

_FROM_THE_MODEL = "Default: as the model's generation_config.json says"
_ANY_OBJECT = {"type": "object"}


class JsonSchema(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = Field(default=None, description="A schema is always enforced")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(extra="forbid")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = Field(default=None, validate_default=True)
    definition: dict[str, Any] | None = Field(
        default=None, alias="schema", description="For json_object, as llama.cpp takes it"
    )

    @field_validator("json_schema", "definition")
    @classmethod
    def _suits_the_type(cls, value: object, info: ValidationInfo) -> object:
        kind = "json_schema" if info.field_name == "json_schema" else "json_object"
        if value is None and kind == "json_schema" == info.data.get("type"):
            raise ValueError("the type 'json_schema' needs it")
        if value is not None and kind != info.data.get("type"):
            raise ValueError(f"it needs the type {kind!r}")
        return value

    def enforced(self) -> dict[str, Any] | None:
        given = self.json_schema.definition if self.json_schema else self.definition
        return None if self.type == "text" else given or _ANY_OBJECT


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class GenerationBody(TaskBody):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Integer = Field(default=1, ge=1, le=MOST_CHOICES)
    stop: str | list[str] | None = Field(default=None, description="It is left out of the text")
    stop_token_ids: list[Integer] = Field(default=[], fail_fast=True)
    ignore_eos: bool = False
    temperature: Number | None = Field(default=None, ge=0, le=2, description=_FROM_THE_MODEL)
    top_p: Number | None = Field(default=None, ge=0, le=1, description=_FROM_THE_MODEL)
    top_k: Integer | None = Field(default=None, ge=-1, description=_FROM_THE_MODEL)
    min_p: Number | None = Field(default=None, ge=0, le=1, description=_FROM_THE_MODEL)
    repetition_penalty: Number | None = Field(default=None, gt=0, description=_FROM_THE_MODEL)
    presence_penalty: Number = Field(default=0, ge=-2, le=2)
    frequency_penalty: Number = Field(default=0, ge=-2, le=2)
    logit_bias: dict[int, Number] | None = Field(default=None, description="By token id")
    seed: Integer | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    user: Ignored = None
    cache_prompt: Ignored = None

    def _task(self, **own: Any) -> Generate:
        shared = GenerationBody.model_fields.keys() & Generate.__dataclass_fields__.keys()
        fields = {name: getattr(self, name) for name in shared}
        return Generate(**fields, schema=self.response_format.enforced(), **own)


class ChatRequest(GenerationBody):
    # These three are checked where they are read, for Python's callers too.
    messages: SkipValidation[Messages]
    tools: SkipValidation[Tools | None] = None
    tool_choice: SkipValidation[ToolChoice | None] = None
    parallel_tool_calls: bool = True
    max_completion_tokens: Count | None = Field(
        default=None, description="Default: until the context is full"
    )
    max_tokens: Count | None = Field(default=None, description="Its older name")
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    chat_template_kwargs: dict[str, Any] | None = Field(
        default=None, description="Further variables of the template, such as enable_thinking"
    )
    modalities: list[Literal["text"]] = Field(default=["text"], fail_fast=True)
    metadata: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None

    @field_validator("top_logprobs")
    @classmethod
    def _needs_logprobs(cls, count: int, info: ValidationInfo) -> int:
        if count and not info.data.get("logprobs"):
            raise ValueError("it needs logprobs to be true")
        return count

    def task(self) -> Generate:
        return self._task(
            messages=self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            chat_template_kwargs=self.chat_template_kwargs,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )


class CompletionRequest(GenerationBody):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(
        description="A text, in which control tokens count as such, or the model's own token ids"
    )
    max_tokens: Integer = Field(default=16, ge=0, lt=2**31)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Integer | None = Field(default=None, description="Only the same as n")
    suffix: Literal[""] = ""

    @field_validator("best_of")
    @classmethod
    def _equals_n(cls, count: int, info: ValidationInfo) -> int:
        if count not in (1, info.data.get("n")):
            raise ValueError("choosing among more than n completions is not supported")
        return count

    def task(self) -> Generate:
        return self._task(
            prompt=self.prompt,
            max_tokens=self.max_tokens,
            logprobs=self.logprobs,
            scores_prompt=self.echo and self.logprobs is not None,
        )
