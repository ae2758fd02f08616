"""A model's chat template: where it lies, what it can express, and a conversation's prompt."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from primserve.errors import InputError, ModelError
from primserve.formats.folders import holds
from primserve.ledger import Charge
from primserve.tasks.generation.escaping import keywords_of, quote_escapes, unescape
from primserve.tasks.generation.messages import Conversation, Message, Role, map_strings
from primserve.tasks.generation.tool_syntax import END_THINK, SYNTAXES, THINK, ToolSyntax
from primserve.tasks.generation.vocabulary import Vocabulary
from primserve.tasks.tokenizer_files import explaining, special_token

if TYPE_CHECKING:
    from primserve.tasks.generation.sandbox import SandboxedTemplate

_FILES = {
    "default": "chat_template.jinja",
    "tool_use": "additional_chat_templates/tool_use.jinja",
}
_TOKEN_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")

_SHORT_ID = 9

# What a template makes of these shows what it can express.
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": "probed_tool",
        "description": "Probes.",
        "parameters": {
            "type": "object",
            "properties": {"x": {"type": "integer", "description": "A number."}},
            "required": ["x"],
        },
    },
}
_PROBE_CALL = {"name": "probed_call", "arguments": {"x": 1}}
_PROBE_MESSAGES = [
    {"role": "user", "content": "Hello."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": "a" * _SHORT_ID, "type": "function", "function": _PROBE_CALL}],
    },
    {"role": "tool", "content": "probed_result", "tool_call_id": "a" * _SHORT_ID},
]


def _short_id(id_: str | None) -> str:
    """A conversation may have begun on another server, whose ids are longer."""
    id_ = unescape(id_ or "")
    if len(id_) == _SHORT_ID and id_.isascii() and id_.isalnum():
        return id_
    return hashlib.sha256(id_.encode(errors="replace")).hexdigest()[:_SHORT_ID]


class ChatTemplate:
    """It is compiled at its first use, so a faulty one leaves completions working."""

    def __init__(self, source: str, settings: dict[str, Any], vocabulary: Vocabulary) -> None:
        self._source, self._vocabulary = source, vocabulary
        tokens = {f"{role}_token": special_token(settings, role) for role in _TOKEN_ROLES}
        self._fixed = {name: text for name, text in tokens.items() if text is not None}
        self._fixed_names = {*tokens, "messages", "tools", "add_generation_prompt"}
        # Some templates make a role's control token of its name.
        self._keywords = keywords_of(source) | set(get_args(Role))
        self.reasons = THINK in source or END_THINK in source

    def render(self, conversation: Conversation) -> str:
        """The prompt for the assistant's turn, escaped for `Vocabulary.encode`."""
        characters = 0

        def escape(text: str) -> str:
            nonlocal characters
            characters += len(text)
            self._vocabulary.check_size(characters, "the conversation")
            return self._vocabulary.escaper.escape(text, self._keywords)

        self._check(conversation)
        messages = map_strings([*map(self._with_reasoning, conversation["messages"])], escape)
        if any(map(_uses_tools, messages)) and self.syntax and self.syntax.has_short_ids:
            for message in messages:
                if message["role"] == "tool":
                    message["tool_call_id"] = _short_id(message.get("tool_call_id"))
                for call in message.get("tool_calls", ()):
                    call["id"] = _short_id(call.get("id"))
        tools = map_strings(conversation["tools"], escape) or None
        variables = map_strings(conversation["chat_template_kwargs"], escape)
        return self._render(messages, tools, variables)

    @cached_property
    def syntax(self) -> ToolSyntax | None:
        text = "".join(self._probed_calls.split())
        text = text.replace(str(_PROBE_CALL["name"]), "NAME").replace('{"x":1}', "ARGUMENTS")
        return next((each for each in SYNTAXES if each.sample in text), None)

    def _check(self, conversation: Conversation) -> None:
        """A model that is not shown a part of the request would answer another one."""
        if taken := sorted(conversation["chat_template_kwargs"].keys() & self._fixed_names):
            raise InputError(f"chat_template_kwargs: {taken[0]!r} cannot be set")
        if conversation["tools"]:
            if not self._shows_tools:
                raise InputError("tools: the model's chat template has no place for them")
            if not self.syntax and conversation["tool_choice"] != "none":
                raise InputError(
                    "tools: the model writes its calls in a form that is not supported. "
                    "Those of Llama 3, Mistral and Qwen are"
                )
        for index, message in enumerate(conversation["messages"]):
            shown = "probed_result" if message["role"] == "tool" else "probed_call"
            if _uses_tools(message) and shown not in self._probed_calls:
                raise InputError(
                    f"messages[{index}]: the model's chat template has no place for tool calls "
                    "or their results"
                )

    def _with_reasoning(self, message: Message) -> Message:
        """A client may send an answer back with its reasoning in it, which templates take out."""
        content = message.get("content") or ""
        if not (self.reasons and message["role"] == "assistant" and END_THINK in content):
            return message
        reasoning = content.partition(END_THINK)[0].rpartition(THINK)[2].strip("\n")
        content = content.rpartition(END_THINK)[2].lstrip("\n")
        return {**message, "content": content, "reasoning_content": reasoning}

    @cached_property
    def _shows_tools(self) -> bool:
        return "probed_tool" in self._probe(_PROBE_MESSAGES[:1])

    @cached_property
    def _probed_calls(self) -> str:
        return self._probe(_PROBE_MESSAGES)

    def _probe(self, messages: list[Any]) -> str:
        _ = self._compiled  # a template that does not compile is reported as such
        try:
            return self._render(messages, [_PROBE_TOOL], {})
        except InputError:
            return ""

    @cached_property
    def _compiled(self) -> "SandboxedTemplate":
        from primserve.tasks.generation.sandbox import SandboxedTemplate  # Jinja is slow to import

        with explaining(ModelError, "the model's chat template is invalid"):
            return SandboxedTemplate(quote_escapes(self._source))

    def _render(self, messages: list[Any], tools: list[Any] | None, more: dict[str, Any]) -> str:
        from primserve.tasks.generation.sandbox import RefusalError

        template = self._compiled
        given = {"messages": messages, "tools": tools, "add_generation_prompt": True}
        with explaining(InputError, "the model's chat template fails on these messages"):
            try:
                return template.render({"documents": None, **more, **self._fixed, **given})
            except RefusalError as error:
                reason = unescape(str(error))
                raise InputError(f"the model's chat template refuses: {reason}") from None


def _uses_tools(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message


def read_templates(folder: Path, settings: dict[str, Any], charge: Charge) -> dict[str, str]:
    """Their sources by name. Files of their own come before tokenizer_config.json."""
    files = {name: folder / file for name, file in _FILES.items() if holds(folder, file)}
    if files:
        charge.grow(sum(path.stat().st_size for path in files.values()))
        with explaining(ModelError, "cannot read the chat template"):
            sources = {name: path.read_text("utf-8-sig") for name, path in files.items()}
        for name, source in sources.items():
            if not source.strip():
                raise ModelError(f"{_FILES[name]} is empty")
        return sources
    found = settings.get("chat_template") or {}
    with explaining(ModelError, "tokenizer_config.json: chat_template is invalid"):
        if isinstance(found, list):
            found = {each["name"]: each["template"] for each in found}
        named = {"default": found} if isinstance(found, str) else dict(found)
        if not all(isinstance(source, str) for source in named.values()):
            raise TypeError("expected a string")
    return {name: source for name, source in named.items() if name in _FILES}
