"""The ways in which models write tool calls. A template shows which of them is its model's."""

from typing import NamedTuple

THINK, END_THINK = "<think>", "</think>"


class ToolSyntax(NamedTuple):
    """In its patterns, a marker stands for the control token of that spelling, if there is one."""

    # How a template writes a call of NAME with the arguments ARGUMENTS, without white space.
    sample: str
    markers: tuple[str, ...]
    # The marker that ends the content and begins the calls. Without one a call is the whole answer.
    trigger: str | None
    # In Lark, with white space allowed between any two symbols: what follows the trigger, with MORE
    # where further calls go; each further call; and a `call`, up to its NAME and from there on.
    calls: str
    more: str
    head: str
    tail: str
    # A regular expression for the end of what precedes a call's arguments. It captures the name.
    header: str
    # Mistral's templates take no other ids than those of nine letters or digits.
    has_short_ids: bool = False


_JSON_HEAD = r'"{" "\"name\"" ":" "\"NAME\""'
_JSON_HEADER = r'"name"\s*:\s*"([^"]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*(?=\{)'

SYNTAXES = (
    # Hermes, which Qwen2.5 and Qwen3 follow.
    ToolSyntax(
        sample='<tool_call>{"name":"NAME","arguments":ARGUMENTS}</tool_call>',
        markers=("<tool_call>", "</tool_call>"),
        trigger="<tool_call>",
        calls="call </tool_call> MORE",
        more="<tool_call> call </tool_call>",
        head=_JSON_HEAD,
        tail=r'"," "\"arguments\"" ":" ARGUMENTS "}"',
        header=_JSON_HEADER,
    ),
    # Mistral 7B and Nemo.
    ToolSyntax(
        sample='[TOOL_CALLS][{"name":"NAME","arguments":ARGUMENTS',
        markers=("[TOOL_CALLS]",),
        trigger="[TOOL_CALLS]",
        calls='"[" call MORE "]"',
        more='"," call',
        head=_JSON_HEAD,
        tail=r'"," "\"arguments\"" ":" ARGUMENTS ("," "\"id\"" ":" /"[A-Za-z0-9]{9}"/)? "}"',
        header=_JSON_HEADER,
        has_short_ids=True,
    ),
    # Mistral Small 3.2 writes an id after the name, and its successors do not.
    *(
        ToolSyntax(
            sample=sample,
            markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
            trigger="[TOOL_CALLS]",
            calls="call MORE",
            more="[TOOL_CALLS] call",
            head='"NAME"',
            tail="([CALL_ID] /[A-Za-z0-9]{9}/)? [ARGS] ARGUMENTS",
            header=r"([A-Za-z0-9_.:-]+)\s*(?:[CALL_ID]\s*\w+\s*)?[ARGS]\s*(?=\{)",
            has_short_ids=True,
        )
        for sample in ("[TOOL_CALLS]NAME[CALL_ID]", "[TOOL_CALLS]NAME[ARGS]ARGUMENTS")
    ),
    # Llama 3.1 to 3.3, whose templates take one call in a message.
    ToolSyntax(
        sample='{"name":"NAME","parameters":ARGUMENTS}',
        markers=("<|python_tag|>",),
        trigger=None,
        calls="(<|python_tag|>)? call",
        more="",
        head=r'"{" ("\"type\"" ":" "\"function\"" ",")? "\"name\"" ":" "\"NAME\""',
        tail=r'"," ("\"parameters\""|"\"arguments\"") ":" ARGUMENTS "}"',
        header=_JSON_HEADER,
    ),
)

# Without a trigger, an answer is a call if it begins in one of these ways, but for white space.
CALL_OPENINGS = ('{"name":"NAME"', '{"type":"function","name":"NAME"')
