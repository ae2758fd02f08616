"""What sentence-transformers puts after an encoder, as modules.json lists it."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from primserve.errors import ModelError, UnsupportedError
from primserve.formats.checkpoint.layers import activate, add
from primserve.formats.checkpoint.padded import PaddedSequences
from primserve.formats.checkpoint.sequences import PoolingMode, Sequences
from primserve.formats.checkpoint.settings import Config, Count, Settings, read_settings, require
from primserve.formats.checkpoint.weights import Weights
from primserve.formats.folders import CONFIG_FILE
from primserve.graph.checks import Checks
from primserve.graph.graph import blame, name_results
from primserve.graph.ops.binary import Divide, Maximum
from primserve.graph.ops.layout import Concat
from primserve.graph.ops.reduction import ReduceL2
from primserve.graph.tensor import Tensor, apply, constant

EMBEDDING = "sentence_embedding"
_MODULES_FILE = "modules.json"


class _Entry(Settings):
    path: str = ""
    type: str

    @property
    def kind(self) -> str:
        """The library has moved its classes, but kept their names."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type

    def config_file(self) -> str:
        path = PurePosixPath(self.path.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or "\0" in self.path or not path.parts:
            raise ModelError(f"{_MODULES_FILE}: {self.path!r} is not a folder within the model's")
        return str(path / CONFIG_FILE)


def _entries(folder: Path) -> list[_Entry]:
    return read_settings(folder, _MODULES_FILE, list[_Entry], missing=[])


def module_files(folder: Path) -> list[str]:
    """Where the settings of the modules after the encoder are, if they have any."""
    return [entry.config_file() for entry in _entries(folder)[1:]]


class Pooling(Settings):
    include_prompt: bool = True
    pooling_mode: PoolingMode | list[PoolingMode] | None = None
    # The old spelling, which the new one overrides.
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = False
    pooling_mode_mean_sqrt_len_tokens: bool = False
    pooling_mode_weightedmean_tokens: bool = False
    pooling_mode_lasttoken: bool = False

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        if mode := self.pooling_mode:
            return (mode,) if isinstance(mode, str) else tuple(mode)
        old: dict[PoolingMode, bool] = {
            "cls": self.pooling_mode_cls_token,
            "max": self.pooling_mode_max_tokens,
            "mean": self.pooling_mode_mean_tokens,
            "mean_sqrt_len_tokens": self.pooling_mode_mean_sqrt_len_tokens,
            "weightedmean": self.pooling_mode_weightedmean_tokens,
            "lasttoken": self.pooling_mode_lasttoken,
        }
        return tuple(mode for mode, is_set in old.items() if is_set) or ("mean",)

    def pool(self, hidden: Tensor, sequences: Sequences | PaddedSequences) -> Tensor:
        result = apply(Concat(1), *(sequences.pool(mode, hidden) for mode in self.modes))
        name_results("pooling", result)
        return result


class _Step(Settings):
    """A module that changes the pooled vectors."""

    module_input_name: str | None = None
    module_output_name: str | None = None

    def apply(self, x: Tensor, folder: Path) -> Tensor:
        raise NotImplementedError


class _Dense(_Step):
    out_features: Count
    bias: bool = True
    activation_function: str = "tanh"
    use_residual: bool = False

    def apply(self, x: Tensor, folder: Path) -> Tensor:
        weights = Weights.of(folder)
        y = activate(self.activation_function, weights["linear"].linear(x, self.bias))
        Checks().equal("out_features", self.out_features, y.shape[1])
        if not self.use_residual:
            return y
        return add(y, x if x.shape == y.shape else weights["residual"].linear(x, bias=False))


class _LayerNorm(_Step):
    def apply(self, x: Tensor, folder: Path) -> Tensor:
        return Weights.of(folder)["norm"].layer_norm(x, 1e-5)


class _Normalize(_Step):
    def apply(self, x: Tensor, folder: Path) -> Tensor:
        length = apply(ReduceL2((1,), keep_dims=True), x)
        return apply(Divide(), x, apply(Maximum(), length, constant(1e-12, "f32")))


class _Dropout(_Step):
    def apply(self, x: Tensor, folder: Path) -> Tensor:
        return x


_STEPS: dict[str, type[_Step]] = {
    "Dense": _Dense,
    "Dropout": _Dropout,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
}


@dataclass(frozen=True)
class Modules:
    pooling: Pooling
    # Each with its folder.
    steps: tuple[tuple[_Step, Path], ...] = ()
    # False if the folder lists no pooling, and the library's default stands in.
    is_listed: bool = True

    @classmethod
    def of(cls, folder: Path, config: Config) -> Self:
        entries = _entries(folder)
        for index, entry in enumerate(entries):
            known = (["Transformer"], ["Pooling"], [*_STEPS])[min(index, 2)]
            if entry.kind not in known:
                raise UnsupportedError(
                    f"{_MODULES_FILE}: the module {entry.type!r} is not supported here; "
                    f"expected {' or '.join(known)}"
                )
        if len(entries) < 2:
            is_causal = config.architecture.endswith("ForCausalLM")
            return cls(Pooling(pooling_mode="lasttoken" if is_causal else "mean"), is_listed=False)
        steps = []
        for entry in entries[2:]:
            name, kind = entry.config_file(), _STEPS[entry.kind]
            step = read_settings(folder, name, kind, missing=None if kind is _Dense else {})
            with blame(name):
                require(step, module_input_name=EMBEDDING)
                if not (entry is entries[-1] and _gives_logits(step)):
                    require(step, module_output_name=EMBEDDING)
            steps.append((step, (folder / name).parent))
        return cls(read_settings(folder, entries[1].config_file(), Pooling), tuple(steps))

    @property
    def normalizes(self) -> bool:
        return bool(self.steps) and isinstance(self.steps[-1][0], _Normalize)

    @property
    def logits(self) -> int:
        """How many logits these modules end in, as a cross-encoder's may. 0 for an embedding."""
        last = self.steps[-1][0] if self.steps else None
        return last.out_features if isinstance(last, _Dense) and _gives_logits(last) else 0

    def finish(self, pooled: Tensor) -> Tensor:
        for step, folder in self.steps:
            with blame(folder.name):
                pooled = step.apply(pooled, folder)
            name_results(folder.name, pooled)
        return pooled


def _gives_logits(step: _Step) -> bool:
    return isinstance(step, _Dense) and step.module_output_name == "scores"
