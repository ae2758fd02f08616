"""A conversation and its tools, in OpenAI's form, and as a chat template takes them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NotRequired, cast

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, with_config
from typing_extensions import TypedDict  # pydantic cannot read the one of Python 3.11

from primserve.errors import InputError, ModelError
from primserve.formats.network_schema import validate

# OpenAI takes 128 tools. No context holds this many messages, at a few tokens each.
_MOST_TOOLS, _MOST_MESSAGES = 512, 20_000
_DEEPEST = 64

Role = Literal["system", "developer", "user", "assistant", "tool"]
# Templates and grammars write these between quotes as they are.
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]


def _text_of(content: object) -> object:
    """Joins the parts of a content, if it is a list of them."""
    if not isinstance(content, list):
        return content
    for part in content:
        if not isinstance(part, dict) or part.get("type") != "text":
            kind = part.get("type") if isinstance(part, dict) else part
            raise ValueError(f"expected parts of the type 'text', got {kind!r:.60}")
        if not isinstance(part.get("text"), str):
            raise ValueError("expected a string as a part's text")
    return "\n".join(part["text"] for part in content)


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


Content = Annotated[
    str | None, BeforeValidator(_text_of, json_schema_input_type=str | list[TextPart] | None)
]


class CalledFunction(TypedDict):
    name: Name
    arguments: Annotated[Any, Field(description="A JSON object, as a string")]


class ToolCall(TypedDict):
    id: NotRequired[str | None]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class Message(TypedDict):
    """Clients send a reply's message back with all that it held, so other fields are ignored."""

    role: Role
    content: NotRequired[Content]
    name: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[Annotated[list[ToolCall], Field(fail_fast=True)] | None]
    tool_call_id: NotRequired[str | None]
    function_call: NotRequired[None]
    audio: NotRequired[None]


@with_config(ConfigDict(extra="allow"))
class Function(TypedDict):
    name: Name
    description: NotRequired[str | None]
    parameters: NotRequired[dict[str, Any] | None]
    strict: NotRequired[bool | None]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class ChosenFunction(TypedDict):
    name: Name


class ChosenTool(TypedDict):
    type: Literal["function"]
    function: ChosenFunction


Messages = Annotated[list[Message], Field(min_length=1, max_length=_MOST_MESSAGES, fail_fast=True)]
Tools = Annotated[list[Tool], Field(max_length=_MOST_TOOLS, fail_fast=True)]
ToolChoice = Literal["none", "auto", "required"] | ChosenTool


class Conversation(TypedDict):
    messages: Messages
    tools: Tools
    tool_choice: ToolChoice
    chat_template_kwargs: dict[str, Any]


_CONVERSATION = TypeAdapter(Conversation)


def _arguments(call: ToolCall, where: str) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    try:
        parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict):
        raise InputError(f"{where}: expected a JSON object as arguments, got {arguments!r:.80}")
    return parsed


def _tidy(message: Message, where: str) -> Message:
    """Templates test whether a key is there, so none may be empty."""
    calls = message.get("tool_calls") or []
    if message.get("content") is None and message["role"] != "assistant":
        raise InputError(f"{where}.content: expected a text")
    if calls and message["role"] != "assistant":
        raise InputError(f"{where}: only the assistant's messages may have tool_calls")
    for index, call in enumerate(calls):
        call["type"] = "function"
        call["function"]["arguments"] = _arguments(call, f"{where}.tool_calls[{index}]")
    role = "system" if message["role"] == "developer" else message["role"]
    given = {key: value for key, value in message.items() if value}
    return cast(Message, {"role": role, "content": ""} | given | {"role": role})


def check_conversation(
    messages: Sequence[Mapping[str, Any]],
    tools: Sequence[Mapping[str, Any]] | None,
    tool_choice: str | Mapping[str, Any] | None,
    variables: Mapping[str, Any] | None,
) -> Conversation:
    given = {
        "messages": messages,
        "tools": tools,
        "tool_choice": tool_choice,
        "chat_template_kwargs": variables,
    }
    usual = {"tools": [], "tool_choice": "auto", "chat_template_kwargs": {}}
    try:
        checked = validate(_CONVERSATION, usual | {k: v for k, v in given.items() if v is not None})
    except ModelError as error:
        raise InputError(str(error)) from None
    names = [tool["function"]["name"] for tool in checked["tools"]]
    if len(set(names)) < len(names):
        raise InputError(f"tools: two are named {max(names, key=names.count)!r}")
    choice = checked["tool_choice"]
    if isinstance(choice, dict) and (name := choice["function"]["name"]) not in names:
        raise InputError(f"tool_choice: there is no tool named {name!r}")
    if choice == "required" and not names:
        raise InputError("tool_choice: 'required' needs tools")
    checked["messages"] = [_tidy(m, f"messages[{i}]") for i, m in enumerate(checked["messages"])]
    # The order of a tool's keys shows in the prompt, and validation does not keep it.
    checked["tools"] = list(tools or [])  # type: ignore[arg-type]
    return checked


def map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of some JSON, with each of its strings changed, keys included."""
    if isinstance(value, str):
        return change(value)
    if depth > _DEEPEST:
        raise InputError(f"the request nests more than {_DEEPEST} deep")
    if isinstance(value, Mapping):
        return {change(str(k)): map_strings(v, change, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(each, change, depth + 1) for each in value]
    if value is not None and not isinstance(value, int | float):
        raise InputError(f"expected only JSON's types, got a {type(value).__name__}")
    return value
