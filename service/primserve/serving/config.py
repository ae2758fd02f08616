"""A model's Triton configuration: what would change an answer is honoured, or else refused."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from primserve import formats
from primserve.errors import ModelError, UnsupportedError
from primserve.formats.files import beside
from primserve.formats.snapshot import note
from primserve.graph.graph import blame
from primserve.serving.protos import messages

CONFIG_FILE = "config.pbtxt"

# Real ones have a few kilobytes, and protobuf's text parser takes a second for this much.
_LONGEST_CONFIG = 2**20

_BACKENDS = ("", "onnxruntime", "primserve")
_PLATFORMS = ("", "onnxruntime_onnx", "primserve_onnx", "primserve_network", "primserve_checkpoint")
_UNSUPPORTED_FLAGS = ("is_shape_tensor", "allow_ragged_batch", "is_non_linear_format_io")


def read_text(path: Path) -> str:
    note(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ModelError(f"{path.name} is not UTF-8: {error}") from None


def _check_length(length: int) -> None:
    if length > _LONGEST_CONFIG:
        raise ModelError(f"expected at most {_LONGEST_CONFIG} bytes, got {length}")


def _parse(text: str, is_json: bool) -> Any:
    from google.protobuf import json_format, text_format

    _check_length(len(text))
    message = messages("primserve.serving", "model_config")["primserve.ModelConfig"]()
    try:
        return (json_format if is_json else text_format).Parse(text, message)
    except (json_format.ParseError, text_format.ParseError) as error:
        if unknown := re.search(r'has no field named "(.*?)"', str(error)):
            raise UnsupportedError(f"the setting {unknown[1]!r} is not supported") from None
        raise ModelError(str(error)) from None


def _refuse_unsupported(message: Any) -> None:
    for setting, known in (("backend", _BACKENDS), ("platform", _PLATFORMS)):
        if (value := getattr(message, setting)) not in known:
            raise UnsupportedError(f"{setting} {value!r} is not supported; expected {known[1]!r}")
    used = [name for name in ("batch_input", "batch_output") if getattr(message, name)]
    used += ["decoupled"] * message.model_transaction_policy.decoupled
    for tensor in (*message.input, *message.output):
        used += [flag for flag in _UNSUPPORTED_FLAGS if getattr(tensor, flag, False)]
    if used:
        raise UnsupportedError(f"the setting {used[0]!r} is not supported")


class Config:
    """`message` is a ModelConfig, or None for a model that has none."""

    def __init__(self, folder: Path | None, override: str | None, name: str | None) -> None:
        """`override` is JSON that stands in for the file. Any `name` must be the config's own."""
        self.folder, self.message = folder, None
        self.origin = CONFIG_FILE if override is None else "the load's config"
        with blame(self.origin):
            if override is not None:
                self.message = _parse(override, is_json=True)
            elif folder and (path := folder / CONFIG_FILE).is_file():
                _check_length(path.stat().st_size)
                self.message = _parse(read_text(path), is_json=False)
            elif folder and path.is_symlink():
                raise ModelError("it is a link that leads nowhere")
            if self.message is not None:
                _refuse_unsupported(self.message)
                if name and self.message.name not in ("", name):
                    raise ModelError(f"its name is {self.message.name!r}, not {name!r}")

    @property
    def model_filename(self) -> str:
        return self.message.default_model_filename if self.message else ""

    def choose_versions(self, found: Collection[int], all_by_default: bool) -> list[int]:
        """Those to serve, lowest first."""
        policy: Any = self.message and self.message.version_policy
        match policy and policy.WhichOneof("choice"):
            case "specific":
                chosen = sorted(set(found) & set(policy.specific.versions))
            case "latest":
                chosen = sorted(found)[max(len(found) - policy.latest.num_versions, 0) :]
            case choice:
                chosen = sorted(found)[0 if choice == "all" or all_by_default else -1 :]
        if not chosen:
            raise ModelError(f"{self.origin}: version_policy picks none of {sorted(found)}")
        return chosen

    def model_file(self, version: Path) -> Path:
        """The model in a version's folder. A version that is a file is its own model."""
        if not version.is_dir():
            return version
        if self.model_filename:
            with blame(f"{self.origin}: default_model_filename"):
                return beside(version / CONFIG_FILE, self.model_filename)
        # Triton lets `model.onnx` be a folder, which holds that file and its external data.
        onnx = version / "model.onnx"
        says_onnx = self.message and "onnx" in self.message.backend + self.message.platform
        if onnx.is_dir() or (says_onnx and onnx.is_file()):
            return formats.find_model_file(onnx)
        return formats.find_model_file(version)
