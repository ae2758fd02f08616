"""One JSON object a line, so that no caller's text can forge or break a record."""

import itertools
import json
import logging
import re
import secrets
import time
from datetime import UTC, datetime
from typing import Any

from primserve.serving.errors import message_of, status_of

_logger = logging.getLogger("primserve")

_FIT_FOR_A_HEADER = re.compile(r"[!-~]{1,128}")
_fresh_ids = map(f"{secrets.token_hex(4)}-{{:x}}".format, itertools.count(1))


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    _logger.setLevel(logging.INFO)


def log(message: str, error: BaseException | None = None, /, **fields: Any) -> None:
    """An error makes it a warning; one that is our own fault also brings its traceback."""
    if error is None:
        _logger.info(message, extra={"fields": fields})
        return
    extra = {"fields": {**fields, "error": message_of(error)}}
    if status_of(error) == 500:
        _logger.error(message, exc_info=error, extra=extra)
    else:
        _logger.warning(message, extra=extra)


def log_request(
    request_id: str, route: str, status: int, started: float, error: BaseException | None = None
) -> None:
    milliseconds = round((time.perf_counter() - started) * 1e3, 3)
    log("request", error, request_id=request_id, route=route[:1000], status=status, ms=milliseconds)


def choose_request_id(offered: str | None) -> str:
    return offered if offered and _FIT_FOR_A_HEADER.fullmatch(offered) else next(_fresh_ids)
