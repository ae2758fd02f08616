"""What can be asked of a model that comes with a tokenizer or image settings, and the answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Literal, NamedTuple, NotRequired, TypedDict, TypeVar

from primserve.errors import InputError
from primserve.native import Array

Kind = Literal[
    "embedding",
    "reranking",
    "text-classification",
    "token-classification",
    "image-classification",
    "image-embedding",
    "generation",
]
Direction = Literal["right", "left"]
Result = TypeVar("Result")


class TooLongError(InputError):
    """A text has more tokens than the model takes."""


class WrongTaskError(InputError):
    """The model does not do what is asked of it."""


class Label(TypedDict):
    """An entity also has its `text`, and that text's place in its input, in characters."""

    label: str
    score: float
    start: NotRequired[int]
    end: NotRequired[int]
    text: NotRequired[str]


class Token(TypedDict):
    """`start` and `stop` count bytes of UTF-8. A token that the tokenizer added has neither."""

    id: int
    text: str
    special: bool
    start: int | None
    stop: int | None


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int


class Scores(NamedTuple):
    """In the order of the documents."""

    scores: Array
    tokens: int


class Labels(NamedTuple):
    results: list[list[Label]]
    tokens: int


@dataclass(frozen=True, kw_only=True)
class TaskRequest(Generic[Result]):
    # The kinds of model that can answer it, and what they are asked to do, for messages.
    kinds: ClassVar[tuple[Kind, ...]]
    verb: ClassVar[str]

    # None leaves it to the operator. Without it an over-long text is an error.
    truncate: bool | None = None
    # The end that is cut off. None leaves it to the tokenizer's settings.
    direction: Direction | None = None


@dataclass(frozen=True)
class Embed(TaskRequest[Embeddings]):
    kinds, verb = ("embedding", "image-embedding"), "embed"

    # Texts; or lists of the model's own token ids, special ones included; or images.
    inputs: Sequence[object]
    prompt_name: str | None = None
    # Keeps the first so many values, and then normalises if the whole vector would have been.
    dimensions: int | None = None
    # None does as the model's folder says.
    normalize: bool | None = None


@dataclass(frozen=True)
class Rerank(TaskRequest[Scores]):
    kinds, verb = ("reranking",), "rerank"

    query: str
    documents: Sequence[str]
    # Logits in place of scores in 0..1.
    raw_scores: bool = False
    max_tokens_per_document: int | None = None


@dataclass(frozen=True)
class Classify(TaskRequest[Labels]):
    kinds = ("text-classification", "token-classification", "image-classification", "reranking")
    verb = "classify"

    # Texts or pairs of texts; or images, each as a file's bytes, a path object or a Pillow image.
    inputs: Sequence[object]
    top_k: int | None = None
    raw_scores: bool = False


@dataclass(frozen=True)
class Tokenize(TaskRequest[list[list[Token]]]):
    """It never cuts a text."""

    kinds = ("embedding", "reranking", "text-classification", "token-classification")
    verb = "tokenize"

    texts: Sequence[str]
    add_special_tokens: bool = True
    prompt_name: str | None = None


@dataclass(frozen=True)
class TaskInfo:
    kind: Kind
    # The most tokens of one input, special ones included. None for images.
    max_tokens: int | None = None
    labels: tuple[str, ...] = ()
    # These describe embeddings.
    dimensions: int | None = None
    pooling: tuple[str, ...] = ()
    normalized: bool = False
    prompt_names: tuple[str, ...] = ()
    default_prompt_name: str | None = None
    # What had to be assumed, since the folder does not say.
    assumptions: tuple[str, ...] = ()

    @property
    def takes_images(self) -> bool:
        return self.kind.startswith("image")

    def answers(self, request: type[TaskRequest[Any]]) -> bool:
        """A model that generates may have embeddings too."""
        return self.kind in request.kinds or (request is Embed and self.dimensions is not None)
