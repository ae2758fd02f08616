"""What a family of models provides. Its fields are the settings in config.json that it reads."""

from typing import Any, ClassVar

from primserve.errors import UnsupportedError
from primserve.formats.checkpoint.sequences import PackedText
from primserve.formats.checkpoint.settings import Config, require
from primserve.formats.checkpoint.weights import Weights
from primserve.graph.tensor import Tensor

# What ends the names of classes whose heads only serve to train the encoder.
_BARE = ("Model", "ForMaskedLM", "ForPreTraining")


class Family(Config):
    # What the names of its classes begin with, and the module that holds its encoder.
    class_prefix: ClassVar[str]
    base_module: ClassVar[str]
    heads: ClassVar[tuple[str, ...]]

    auto_map: dict[str, Any] | None = None
    quantization_config: Any = None
    pruned_heads: Any = None

    def check(self) -> None:
        """Refuses the settings that would make the results differ from the library's."""
        require(self, quantization_config=None, pruned_heads=None)
        self.refuse_own_code()

    def refuse_own_code(self) -> None:
        for name, code in (self.auto_map or {}).items():
            if name.startswith("AutoModel"):
                raise UnsupportedError(f"auto_map names code of the model's own: {code!r:.200}")

    def check_architecture(self) -> None:
        known = [self.class_prefix + each for each in (*_BARE, *self.heads)]
        if self.architecture and self.architecture not in known:
            raise UnsupportedError(
                f"the architecture {self.architecture!r} is not supported; "
                f"of this family, {', '.join(known)} are"
            )

    def base(self, weights: Weights) -> Weights:
        """The encoder's weights, which have a module of their own if a head was saved too."""
        return weights[self.base_module] if weights.has(self.base_module) else weights


class TextFamily(Family):
    heads: ClassVar[tuple[str, ...]] = ("ForSequenceClassification", "ForTokenClassification")

    is_decoder: bool | None = None
    is_causal: bool | None = None

    def check(self) -> None:
        super().check()
        require(self, is_decoder=False, is_causal=False)

    def encode(self, weights: Weights, text: PackedText, rows: Tensor | None = None) -> Tensor:
        """The last hidden state, [tokens, hidden]. Given `rows`, the last layer does only those."""
        raise NotImplementedError

    def first_tokens(self, weights: Weights, text: PackedText) -> Tensor:
        return self.encode(weights, text, text.sequences.first_rows())

    def classify(self, weights: Weights, text: PackedText) -> Tensor:
        raise NotImplementedError

    def classify_tokens(self, weights: Weights, text: PackedText) -> Tensor:
        return weights["classifier"].linear(self.encode(weights, text))


class ImageFamily(Family):
    heads = ("ForImageClassification",)

    classifier_module: ClassVar[str] = "classifier"

    def pixels(self) -> Tensor:
        """The model's input."""
        raise NotImplementedError

    def encode(self, weights: Weights, pixels: Tensor) -> Tensor:
        """What the classifier reads: [batch, hidden]."""
        raise NotImplementedError
