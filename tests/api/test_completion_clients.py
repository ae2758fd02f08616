"""The stock clients of OpenAI and LangChain, on the routes that generate text."""

from typing import Literal

import openai
import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, ConfigDict

from tests.chat_models import CONTEXT

HELLO = [{"role": "user", "content": "hello"}]


class Place(BaseModel):
    """Gives the weather."""

    model_config = ConfigDict(extra="forbid")

    city: Literal["Paris", "Zürich"]
    celsius: bool


@pytest.fixture
def client(chat_server):
    with openai.OpenAI(base_url=f"{chat_server.url}/v1", api_key="none", max_retries=0) as opened:
        yield opened


# The client warns that OpenAI has retired /v1/completions.
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_whole_and_streamed(client):
    fields = {"model": "llama", "max_tokens": 20, "seed": 3}
    whole = client.chat.completions.create(messages=HELLO, **fields)
    with client.chat.completions.stream(messages=HELLO, **fields) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == whole.choices[0].message.content != ""
    chunks = client.completions.create(prompt="the", stream=True, **fields)
    text = "".join(chunk.choices[0].text for chunk in chunks)
    assert text == client.completions.create(prompt="the", **fields).choices[0].text != ""
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(prompt=[5] * 2 * CONTEXT, stream=True, **fields)
    assert caught.value.code == "context_length_exceeded"


def test_openai_parses_answers_and_calls(client):
    fields = {"model": "llama", "messages": HELLO, "seed": 3}
    answer = client.chat.completions.parse(response_format=Place, **fields)
    assert isinstance(answer.choices[0].message.parsed, Place)
    fields |= {"tools": [openai.pydantic_function_tool(Place)]}
    with client.chat.completions.stream(tool_choice="required", **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)
    result = {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}
    fields["messages"] = [*HELLO, message, result]
    assert client.chat.completions.create(max_tokens=2, **fields).usage.completion_tokens


def test_a_failure_in_the_middle_of_a_stream_is_raised(client):
    """The constant is too long, which shows only when the answer comes to it."""
    items = [*[{"type": "boolean"}] * 20, {"const": "a" * 5000}]
    schema = {"type": "array", "prefixItems": items, "minItems": len(items)}
    form = {"type": "json_schema", "json_schema": {"name": "long", "schema": schema}}
    fields = {"model": "llama", "messages": HELLO, "response_format": form, "seed": 3}
    with pytest.raises(openai.APIError, match="dictates more than"):
        list(client.chat.completions.create(stream=True, **fields))


def test_langchain(chat_server):
    url = f"{chat_server.url}/v1"
    chat = ChatOpenAI(model="llama", base_url=url, api_key="none", seed=3, max_tokens=300)
    chunks = list(chat.stream("hello", stream_usage=True))
    whole, added = chat.invoke("hello"), sum(chunks[1:], chunks[0])
    assert added.content == whole.content != ""
    assert added.usage_metadata["total_tokens"] == whole.usage_metadata["total_tokens"]
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(Place, method=method).invoke("hello"), Place)
    calling = chat.bind_tools([Place], tool_choice="any")
    chunks = list(calling.stream("hello"))
    asked = sum(chunks[1:], chunks[0])
    (call,) = asked.tool_calls
    assert Place(**call["args"])
    result = ToolMessage("Sunny", tool_call_id=call["id"])
    assert calling.invoke([HumanMessage("hello"), asked, result]).tool_calls
