"""gzip and deflate."""

import zlib

from primserve.errors import InputError
from primserve.serving.errors import RequestError, too_large

# zlib's code for each wrapper.
_WINDOW_BITS = {"gzip": 31, "deflate": 15}

# tritonclient rejects a compressed reply that expands past this.
_LARGEST_COMPRESSED = 32 * 2**20


def decompress(data: bytes, coding: str, limit: int) -> bytes:
    if coding not in _WINDOW_BITS:
        raise RequestError(415, f"expected Content-Encoding gzip or deflate, got {coding!r}")
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        result = stream.decompress(data, limit + 1)
    except zlib.error as error:
        raise InputError(f"the body is not valid {coding}: {error}") from None
    if len(result) > limit:
        raise too_large("the decompressed body", None, limit, "max-body-size")
    if not stream.eof or stream.unused_data:
        raise InputError(f"the body is cut off, or is more than one {coding} stream")
    return result


def reply_coding(accepted: str, size: int) -> str | None:
    """Only for a client that names one coding alone.

    A list is what libraries send by default, and compressing floats costs more time than it saves.
    """
    return accepted if accepted in _WINDOW_BITS and size <= _LARGEST_COMPRESSED else None


def compress(data: bytes, coding: str) -> bytes:
    return zlib.compress(data, level=1, wbits=_WINDOW_BITS[coding])
