"""Models from the Hugging Face hub. No server module can import this, so no route can download."""

import posixpath
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from primserve import formats
from primserve.errors import Error, ModelError, UnsupportedError, suggestion
from primserve.formats.folders import (
    CONFIG_FILE,
    PREPROCESSOR_FILES,
    SINGLE_WEIGHTS,
    TASK_FILES,
    TOKENIZER_FILES,
    WEIGHT_FILES,
    gguf_models,
    gguf_shards,
    without_shard,
)
from primserve.formats.json_text import parse_json
from primserve.serving.layout import HUB_ID_FILE

SCHEME = "hf://"
# A revision has no slash, but for the hub's own refs/pr/N and refs/convert/NAME.
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@((?:refs/(?:pr|convert)/)?[^/]+))?(?:/(.*))?")

# Where exporters put the model in full precision.
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")
_LISTED_CHOICES = 30

# A tokenizer.json holds all of these.
_VOCABULARIES = {"vocab.txt", "vocab.json", "merges.txt"}


@dataclass(frozen=True)
class Download:
    """A model in the hub's cache, with the files that go with it, by their names in one folder."""

    name: str
    repository: str
    file: Path
    files: dict[str, Path]

    def link(self, parent: Path) -> Path:
        """A folder of links. A server names a model after its folder, and the cache's is a hash."""
        folder = parent / self.name
        for name, target in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)
        (folder / HUB_ID_FILE).write_text(self.repository, encoding="utf-8")
        return folder


@contextmanager
def _explaining(repository: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    try:
        yield
    except errors.GatedRepoError:
        raise Error(f"{repository} is gated: accept its terms, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise Error(f"the hub has no {repository}; if it is private, set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise Error(f"{repository} has no such revision") from None
    except errors.HFValidationError as error:
        raise Error(str(error)) from None
    except Exception as error:  # the classes of its HTTP client differ between releases
        cause = " ".join(str(error).split()) or type(error).__name__
        raise Error(f"cannot get {repository} from {constants.ENDPOINT}: {cause}") from error


def _list_files(repository: str, revision: str | None) -> tuple[list[str], Error | None]:
    """The hub's files or, with the reason why it cannot be asked, those in the cache."""
    import huggingface_hub as hub
    from huggingface_hub.constants import HF_HUB_ETAG_TIMEOUT

    try:
        with _explaining(repository):
            info = hub.model_info(repository, revision=revision, timeout=HF_HUB_ETAG_TIMEOUT)
            return [each.rfilename for each in info.siblings or ()], None
    except Error as error:
        with suppress(Exception):
            # Asking for no file gives the folder even if it holds only some of the repository's.
            root = hub.snapshot_download(
                repository, revision=revision, local_files_only=True, ignore_patterns="*"
            )
            files = filter(Path.is_file, Path(root).rglob("*"))
            return [file.relative_to(root).as_posix() for file in files], error
        raise


def _choose(address: str, wanted: str, files: Collection[str], failure: Error | None) -> str:
    """`wanted` is a file, a folder or nothing, and `address` is what comes before it."""
    if wanted in files:
        if not wanted.lower().endswith((".onnx", ".json", ".gguf")):
            raise Error(f"{address}/{wanted}: expected a .json, .onnx or .gguf file")
        return wanted
    for name in _USUAL_FILES:
        if (file := posixpath.join(wanted, name)) in files:
            return file
    if failure:  # what happens to be in the cache says nothing of the choices
        raise failure
    models = sorted(file for file in files if file.lower().endswith(".onnx")) + gguf_models(files)
    within = [file for file in models if file.startswith(posixpath.join(wanted, ""))]
    if len(within) == 1:
        return within[0]
    if within:
        fault = "has several model files, so name one"
    elif wanted:
        fault = f"has no model {wanted!r}{suggestion(wanted, models)}"
    else:
        fault = (
            "has no ONNX or GGUF file, and no safetensors checkpoint of an architecture that we "
            "know; export it to ONNX, or use a repository that has"
        )
    lines = [f"{address}/{file}" for file in within or models]
    if (more := len(lines) - _LISTED_CHOICES) > 0:
        lines[_LISTED_CHOICES:] = [f"and {more} more"]
    raise Error("\n  ".join([f"{address} {fault}", *lines]))


def _named_files(model: Path) -> set[str]:
    """The files that hold a model's weights."""
    if model.suffix.lower() == ".json":
        network = parse_json(model.read_bytes())
        return {str(network.get("weights", ""))} if isinstance(network, dict) else set()
    from primserve.formats.onnx.file import OnnxFile

    file = OnnxFile(model)
    tensors = [tensor for tensor, _ in file.initializers.values()]
    tensors += [each.t for node in file.model.graph.node for each in node.attribute]
    return {each.value for t in tensors for each in t.external_data if each.key == "location"}


def _model_name(repository: str, file: str) -> str:
    """`org/bert` is `bert`, and its `model_int8.onnx` is `bert-int8`."""
    variant = re.sub(r"^model([_.-]|$)", "", PurePosixPath(file).stem)
    name = "-".join(filter(None, [repository.partition("/")[2], variant]))
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:128]


class _Repository:
    """Fetches files of one commit, even if the branch moves meanwhile."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self._revision = name, revision
        self.files, self.failure = _list_files(name, revision)

    def fetch(self, folder: str, names: Iterable[str]) -> dict[str, Path]:
        from huggingface_hub import hf_hub_download

        paths, only = {}, self.failure is not None
        for name in names:
            file = posixpath.join(folder, name)
            with _explaining(self.name):
                path = hf_hub_download(
                    self.name, file, revision=self._revision, local_files_only=only
                )
            paths[name] = Path(path).absolute()
            self._revision = paths[name].parents[file.count("/")].name
        return paths

    def matching(self, folder: str, patterns: Iterable[str]) -> list[str]:
        """Names relative to the folder."""
        prefix = posixpath.join(folder, "")
        names = [file.removeprefix(prefix) for file in self.files if file.startswith(prefix)]
        found = [n for n in names if any(PurePosixPath("/", n).match(f"/{p}") for p in patterns)]
        return [n for n in found if n not in _VOCABULARIES or "tokenizer.json" not in found]


def _checkpoint(repository: _Repository, folder: str) -> Download | None:
    """None if the folder holds none of a family that we know."""
    from primserve.formats.checkpoint import FAMILIES

    weights = repository.matching(folder, WEIGHT_FILES)
    if not repository.matching(folder, [CONFIG_FILE]) or all("/" in name for name in weights):
        return None
    file = repository.fetch(folder, [CONFIG_FILE])[CONFIG_FILE]
    config = parse_json(file.read_bytes())
    if not isinstance(config, dict) or str(config.get("model_type")) not in FAMILIES:
        return None
    # The weights come last, so that a download that was cut short cannot pass for a whole model.
    files = repository.fetch(folder, [*repository.matching(folder, TASK_FILES), *weights])
    return Download(_model_name(repository.name, ""), repository.name, file, files)


def _exported(repository: _Repository, chosen: str, is_named: bool) -> Download:
    folder, name = posixpath.split(chosen)
    above, last = posixpath.split(folder)
    is_above = last == "onnx" and repository.matching(above, TOKENIZER_FILES + PREPROCESSOR_FILES)
    root = above if is_above else folder
    modules = [pattern for pattern in WEIGHT_FILES if "/" in pattern]
    files = repository.fetch(root, repository.matching(root, [*TASK_FILES, *modules]))
    model = repository.fetch(folder, [name])[name]
    try:
        named = {PurePosixPath(each.replace("\\", "/")) for each in _named_files(model)}
    except ModelError as error:
        raise ModelError(f"{chosen}: {error}") from None
    # A name that is missing, or that leaves the folder, is not listed. Loading explains those.
    beside = {str(each) for each in named | {PurePosixPath("labels.txt")} if not each.is_absolute()}
    listed = sorted(each for each in beside if posixpath.join(folder, each) in repository.files)
    files |= repository.fetch(folder, listed) | {f"model{model.suffix.lower()}": model}
    served_as = _model_name(repository.name, chosen if is_named else "")
    return Download(served_as, repository.name, model, files)


def _gguf(repository: _Repository, chosen: str, is_named: bool) -> Download:
    folder, name = posixpath.split(chosen)
    files = repository.fetch(folder, shards := gguf_shards(name))
    # Such a file's own name already tells the model and its variant.
    stem = PurePosixPath(without_shard(name)).stem
    served_as = _model_name(f"/{stem}" if is_named else repository.name, "")
    return Download(served_as, repository.name, files[shards[0]], files)


def download(address: str) -> Download:
    """Fetches what the cache lacks, with progress on a terminal."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise Error(f"expected hf://OWNER/NAME[@REVISION][/FILE], got {address!r}")
    if not find_spec("huggingface_hub"):
        raise Error(f"{address} needs a package: pip install huggingface-hub")
    wanted = (parts[3] or "").strip("/")
    if posixpath.basename(wanted) in (CONFIG_FILE, SINGLE_WEIGHTS):
        wanted = posixpath.dirname(wanted)
    # As in the hub's URLs, a revision's slash may be %2F.
    repository = _Repository(parts[1], parts[2] and unquote(parts[2]))
    if checkpoint := _checkpoint(repository, wanted):
        try:
            if any(posixpath.join(wanted, name) in repository.files for name in _USUAL_FILES):
                formats.read(checkpoint.file)
            return checkpoint
        except UnsupportedError:
            pass  # the export has the head or the setting that we lack
    before_file = address[: max(parts.end(1), parts.end(2))]
    chosen = _choose(before_file, wanted, repository.files, repository.failure)
    fetch = _gguf if chosen.lower().endswith(".gguf") else _exported
    return fetch(repository, chosen, chosen == wanted)
