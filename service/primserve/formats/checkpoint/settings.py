"""A folder's JSON files, as typed settings. Keys that change no result are ignored."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.folders import holds, read_document
from primserve.formats.json_text import PARSED_PER_JSON_BYTE, parse_json
from primserve.formats.network_schema import validate
from primserve.graph.graph import blame
from primserve.ledger import Charge

# What a class name in `architectures` ends with, for each head.
Head = Literal["ForSequenceClassification", "ForTokenClassification", "ForImageClassification"]
_HEADS: tuple[Head, ...] = get_args(Head)

Count = Annotated[int, Field(gt=0, lt=2**31)]
Epsilon = Annotated[float, Field(ge=0, lt=1)]

_Parsed = TypeVar("_Parsed")


class Settings(BaseModel):
    model_config = ConfigDict(protected_namespaces=(), defer_build=True)


def read_settings(folder: Path, name: str, kind: type[_Parsed], missing: Any = None) -> _Parsed:
    """Reads a file. If it is not there, `missing` stands for what it would hold."""
    with blame(name):
        if not holds(folder, name):
            if missing is None:
                raise ModelError("the file is missing")
            return validate(TypeAdapter(kind), missing)
        try:
            with Charge() as charge:
                data = read_document(folder, name, charge, PARSED_PER_JSON_BYTE)
                return validate(TypeAdapter(kind), parse_json(data))
        except OSError as error:
            raise ModelError(f"cannot read it: {error.strerror}") from error


def require(settings: Settings, **supported: Any) -> None:
    """Refuses a setting unless it has the one value that we implement, or is left empty."""
    for name, value in supported.items():
        if (found := getattr(settings, name)) and found != value:
            raise UnsupportedError(f"the setting {name} = {found!r:.200} is not supported")


class _CrossEncoderSettings(Settings):
    activation_fn: str | None = None


class Config(Settings):
    """What any model's config.json may say of its task."""

    model_type: str = ""
    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    num_labels: Annotated[int, Field(ge=0, le=2**20)] | None = None
    problem_type: (
        Literal["regression", "single_label_classification", "multi_label_classification"] | None
    ) = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    sentence_transformers: _CrossEncoderSettings | None = None
    sbert_ce_default_activation_function: str | None = None

    @property
    def architecture(self) -> str:
        return self.architectures[0] if self.architectures else ""

    @property
    def head(self) -> Head | None:
        return next((each for each in _HEADS if self.architecture.endswith(each)), None)

    def usable_positions(self) -> int | None:
        # Some configurations say -1, for no limit.
        return max(self.max_position_embeddings or 0, 0) or None

    def labels(self) -> tuple[str, ...]:
        """The library leaves id2label out of the file if it has its default, of two labels."""
        if not self.id2label:
            return tuple(f"LABEL_{index}" for index in range(self.num_labels or 2))
        if missing := set(range(len(self.id2label))) - self.id2label.keys():
            raise ModelError(f"id2label has no label for {min(missing)}")
        return tuple(str(label) for _, label in sorted(self.id2label.items()))
