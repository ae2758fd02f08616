"""Models from the Hugging Face hub. No server module can import this, so no route can download."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from primserve.errors import Error, ModelError, suggestion
from primserve.formats.json_text import parse_json

SCHEME = "hf://"
# A revision has no slash, but for the hub's own refs/pr/N and refs/convert/NAME.
_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@((?:refs/(?:pr|convert)/)?[^/]+))?(?:/(.*))?")

# Where exporters put the model in full precision.
_USUAL_FILES = ("model.onnx", "onnx/model.onnx")
_LISTED_CHOICES = 30


@dataclass(frozen=True)
class Download:
    """A model in the hub's cache, with the files that go with it, relative to its folder."""

    name: str
    file: Path
    companions: list[str]

    def link(self, parent: Path) -> Path:
        """A folder of links. A server names a model after its folder, and the cache's is a hash."""
        folder = parent / self.name
        links = {name: name for name in self.companions}
        for name, target in (links | {f"model{self.file.suffix.lower()}": self.file.name}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(self.file.parent / target)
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
        if not wanted.lower().endswith((".onnx", ".json")):
            raise Error(f"{address}/{wanted}: expected a .json or .onnx file")
        return wanted
    for name in _USUAL_FILES:
        if (file := posixpath.join(wanted, name)) in files:
            return file
    if failure:  # what happens to be in the cache says nothing of the choices
        raise failure
    models = sorted(file for file in files if file.lower().endswith(".onnx"))
    within = [file for file in models if file.startswith(posixpath.join(wanted, ""))]
    if len(within) == 1:
        return within[0]
    if within:
        fault = "has several ONNX files, so name one"
    elif wanted:
        fault = f"has no model {wanted!r}{suggestion(wanted, models)}"
    else:
        fault = "has no ONNX file; export one, or use a repository that has"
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


def download(address: str) -> Download:
    """Fetches what the cache lacks, with progress on a terminal."""
    if not (parts := _ADDRESS.fullmatch(address)):
        raise Error(f"expected hf://OWNER/NAME[@REVISION][/FILE], got {address!r}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise Error(f"{address} needs a package: pip install huggingface-hub") from None
    repository, wanted = parts[1], (parts[3] or "").strip("/")
    revision = parts[2] and unquote(parts[2])  # as in the hub's URLs, where a slash is %2F
    files, failure = _list_files(repository, revision)
    chosen = _choose(address[: max(parts.end(1), parts.end(2))], wanted, files, failure)

    def fetch(file: str, revision: str | None) -> Path:
        with _explaining(repository):
            only = failure is not None
            path = hf_hub_download(repository, file, revision=revision, local_files_only=only)
            return Path(path).absolute()

    model, folder = fetch(chosen, revision), PurePosixPath(chosen).parent
    commit = model.parents[len(folder.parts)].name  # the branch may move while we download
    try:
        named = {PurePosixPath(name.replace("\\", "/")) for name in _named_files(model)}
    except ModelError as error:
        raise ModelError(f"{chosen}: {error}") from None
    # A name that is missing, or that leaves the folder, is not listed. Loading explains those.
    beside = {str(name) for name in named | {PurePosixPath("labels.txt")} if not name.is_absolute()}
    companions = sorted(name for name in beside if str(folder / name) in files)
    for name in companions:
        fetch(str(folder / name), commit)
    return Download(_model_name(repository, chosen if chosen == wanted else ""), model, companions)
