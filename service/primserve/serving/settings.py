"""What an operator may choose. Each field is a flag of `serve`, and a PRIMSERVE_* variable."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from primserve.tasks.task import BATCH_TOKENS

MIB, GIB = 2**20, 2**30

FPMATH_HELP = "bf16 rounds the weights to that type, which halves their memory."


def _setting(default: Any, help: str, **option: Any) -> Any:
    return field(default=default, metadata={"help": help, **option})


def _size(default: int, help: str) -> Any:
    return _setting(default, help, metavar="SIZE")


@dataclass(frozen=True)
class Settings:
    host: str = _setting("127.0.0.1", "The address to listen on.")
    port: int = _setting(8000, "The HTTP port. 0 picks a free one.", min=0, max=65535)
    grpc_port: int | None = _setting(None, "Also serve gRPC, on this port.", min=0, max=65535)
    threads: int | None = _setting(None, "Default: the physical cores that we may use.", min=1)
    skip_padding: bool = _setting(False, "Give zeros for masked tokens, and spend no time on them.")
    fpmath: Literal["f32", "bf16"] = _setting("f32", FPMATH_HELP)
    truncate: bool = _setting(False, "Cut over-long texts, unless a request says not to.")
    max_batch_tokens: int = _setting(BATCH_TOKENS, "The tokens of texts that share a run.", min=1)
    prefix_cache_size: int | None = _setting(
        None,
        "How far a KV cache grows to keep earlier prompts. Default: a quarter of the weights.",
        metavar="SIZE",
    )

    name: str | None = _setting(None, "The name to serve a single model under.")
    all_versions: bool = _setting(False, "Serve every version of a model, not just the highest.")
    poll: float = _setting(0, "Seconds between looks for changed models. 0: never.", min=0)

    api_key: Sequence[str] = _setting((), "A key that callers must send. Repeatable.")
    admin_key: Sequence[str] = _setting((), "A key for loading and unloading. Repeatable.")
    allow_model_changes: bool = _setting(
        False, "Allow uploads and unloads beyond loopback with no admin key."
    )
    allowed_host: Sequence[str] = _setting(
        (), "A further Host that a keyless loopback server accepts. Repeatable.", metavar="NAME"
    )
    tls_cert: Path | None = _setting(None, "A PEM certificate chain.", exists=True, dir_okay=False)
    tls_key: Path | None = _setting(None, "Its PEM private key.", exists=True, dir_okay=False)

    memory_budget: int | None = _setting(
        None,
        "For models and requests together. Default: most of what the container or machine has.",
        metavar="SIZE",
    )
    max_connections: int = _setting(4096, "HTTP connections that may be open at once.", min=1)
    max_queue_requests: int = _setting(512, "Requests that may be in the server at once.", min=1)
    max_queue_size: int = _size(256 * MIB, "The bytes that those requests may hold.")
    max_body_size: int = _size(64 * MIB, "One request, before and after decompression.")
    max_upload_size: int = _size(2 * GIB, "One uploaded model.")
    max_json_depth: int = _setting(32, "How deeply a request's JSON may nest.", min=4, max=256)
    max_ops: int = _setting(50_000, "The ops of one model.", min=1)
    max_model_memory: int = _size(8 * GIB, "The weights of one model.")
    max_request_memory: int = _size(2 * GIB, "The tensors and workspace of one run.")

    request_timeout: float = _setting(
        60, "Seconds that a request may take to arrive, wait its turn and run.", min=0.001
    )
    # Longer than the 60 s of common proxies, so that they close an idle connection before we do.
    keep_alive: int = _setting(75, "Seconds that an idle connection stays open.", min=1)
    shutdown_delay: int = _setting(5, "Seconds to go on serving after SIGTERM.", min=0)
    shutdown_timeout: int = _setting(20, "Seconds to wait for open requests after that.", min=1)
    access_log: bool = _setting(False, "Log every request, not just those that fail.")
