"""The body of an HTTP reply, which is charged as it grows."""

import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from primserve.ledger import SMALLEST_TRACKED, Charge, ledger
from primserve.native import Array
from primserve.serving.errors import too_large
from primserve.tensors import json_writer

# A server or a compressor copies what it is given, so a long reply goes in pieces of this size.
_PIECE = 256 * 1024


@dataclass(slots=True)
class Reply:
    parts: list[bytes | memoryview]
    headers: list[tuple[bytes, bytes]]

    @property
    def size(self) -> int:
        return sum(map(len, self.parts))

    def pieces(self) -> Iterator[memoryview]:
        for part in self.parts:
            for start in range(0, len(part), _PIECE):
                yield memoryview(part)[start : start + _PIECE]


def json_text(document: Any, arrays: Iterable[Array], limit: int, charge: Charge) -> bytes:
    """`arrays` are those that the document holds, and `limit` is --max-request-memory."""
    count = json_writer.count_values(arrays)
    if count <= json_writer.PIECE_VALUES:
        if len(whole := json_writer.write_whole(document)) >= SMALLEST_TRACKED:
            charge.grow(len(whole))
        return whole
    # No value takes less than a digit and a comma, so a hopeless reply is refused at once.
    before, least, text = charge.size, 2 * count, io.BytesIO()
    if least > limit:
        raise too_large("the reply as JSON", None, limit, "max-request-memory")
    ledger.check(least, "the reply as JSON")
    for piece in json_writer.write_pieces(document):
        charge.resize(before + max(least, text.tell() + len(piece)))
        text.write(piece)
    return text.getvalue()
