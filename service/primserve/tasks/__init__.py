"""Texts and images in, answers out: the host's work before and after a model's run."""

from primserve.tasks.generation.results import Generation
from primserve.tasks.model import Model, load
from primserve.tasks.requests import (
    Classify,
    Embed,
    Embeddings,
    Label,
    Labels,
    Rerank,
    Scores,
    TaskInfo,
    TaskRequest,
    Token,
    Tokenize,
    TooLongError,
    WrongTaskError,
)

__all__ = [
    "Classify",
    "Embed",
    "Embeddings",
    "Generation",
    "Label",
    "Labels",
    "Model",
    "Rerank",
    "Scores",
    "TaskInfo",
    "TaskRequest",
    "Token",
    "Tokenize",
    "TooLongError",
    "WrongTaskError",
    "load",
]
