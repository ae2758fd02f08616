"""gzip and deflate."""

import io
import zlib

from primserve.api.access import Headers
from primserve.api.codecs.replies import Reply
from primserve.errors import InputError
from primserve.ledger import Charge
from primserve.serving.errors import RequestError, too_large

# zlib's code for each wrapper.
_WINDOW_BITS = {"gzip": 31, "deflate": 15}

# The most by which the deflate format can shrink anything.
BEST_RATIO = 1032

# What is unpacked between two charges.
_STEP = 256 * 1024

# tritonclient rejects a compressed reply that expands past this.
_LARGEST_COMPRESSED = 32 * 2**20

# These libraries ask for gzip alone unless they are told not to.
_ALWAYS_ASKING = ("Go-http-client/", "okhttp/")

# zlib takes several times as long over real floats as a network takes to send them, and halves them
# at best. So a long reply is compressed only if a sample shrinks by this much, as masks and ids do.
_SAMPLE, _WORTHWHILE_RATIO = 16 * 1024, 3


def decompress(data: bytes, coding: str, limit: int, charge: Charge) -> bytes:
    if coding not in _WINDOW_BITS:
        raise RequestError(415, f"expected Content-Encoding gzip or deflate, got {coding!r}")
    stream, result = zlib.decompressobj(_WINDOW_BITS[coding]), io.BytesIO()
    for start in range(0, len(data), _STEP):
        pending = data[start : start + _STEP]
        while not stream.unused_data:
            try:
                piece = stream.decompress(pending, _STEP)
            except zlib.error as error:
                raise InputError(f"the body is not valid {coding}: {error}") from None
            if result.tell() + len(piece) > limit:
                raise too_large("the decompressed body", None, limit, "max-body-size")
            charge.grow(len(piece))
            result.write(piece)
            if not (pending := stream.unconsumed_tail) and len(piece) < _STEP:
                break
    if not stream.eof or stream.unused_data:
        raise InputError(f"the body is cut off, or is more than one {coding} stream")
    return result.getvalue()


def reply_coding(headers: Headers) -> str | None:
    """Only for a client that chose one. A list is what most libraries send by default."""
    coding = headers.get("accept-encoding")
    if coding not in _WINDOW_BITS or headers.get("user-agent", "").startswith(_ALWAYS_ASKING):
        return None
    return coding


def _is_worthwhile(reply: Reply) -> bool:
    if reply.size <= 4 * _SAMPLE:
        return True
    longest = max(reply.parts, key=len)
    sample = longest[len(longest) // 2 : len(longest) // 2 + _SAMPLE]
    shrinks = len(zlib.compress(sample, 1)) * _WORTHWHILE_RATIO <= len(sample)
    return shrinks and reply.size <= _LARGEST_COMPRESSED


def compress(reply: Reply, coding: str, charge: Charge) -> Reply:
    """`charge` is that of the reply, and then that of the result."""
    if not _is_worthwhile(reply):
        return reply
    stream, result = zlib.compressobj(1, wbits=_WINDOW_BITS[coding]), io.BytesIO()
    for piece in map(stream.compress, reply.pieces()):
        charge.grow(len(piece))
        result.write(piece)
    result.write(stream.flush())
    charge.resize(result.tell())
    return Reply([result.getvalue()], [*reply.headers, (b"content-encoding", coding.encode())])
