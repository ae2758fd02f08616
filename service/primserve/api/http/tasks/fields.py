"""What the bodies of the task routes have in common."""

from collections.abc import Iterator
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field

from primserve.native import Array

_Item = TypeVar("_Item")

# OpenAI takes 2,048 inputs in a request, and Cohere 10,000.
MOST_INPUTS = 20_000

Text = Annotated[str, Field(min_length=1)]
Count = Annotated[int, Field(ge=1, lt=2**31, strict=True)]
Inputs = Annotated[list[_Item], Field(min_length=1, max_length=MOST_INPUTS, fail_fast=True)]


def as_list(value: object) -> object:
    if not isinstance(value, str | list):
        raise ValueError("expected a text, or a list of texts")
    return [value] if isinstance(value, str) else value


Texts = Annotated[Inputs[Text], BeforeValidator(as_list, json_schema_input_type=str | list[str])]

TRUNCATE_HELP = "Cut a text that is longer than the model takes, in place of refusing it"


class TaskBody(BaseModel):
    model: str | None = Field(
        default=None,
        max_length=1000,
        description="The served name, or OWNER/NAME. Needed only if several models fit the route",
    )


def best_first(scores: Array, count: int | None = None) -> Iterator[tuple[int, Any]]:
    """Indices with their scores. Equal scores keep their order."""
    for index in np.argsort(-scores, kind="stable")[:count].tolist():
        yield index, scores[index]
