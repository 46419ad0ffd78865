"""What is sent to a command or a file."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from typing import IO

Data = str | bytes | IO[bytes] | IO[str] | Iterable[str | bytes]
"""Text, which is sent as UTF-8; bytes; an open file; or pieces of text or bytes."""

_CHUNK_BYTES = 128 << 10
# How much input can be on its way when a supervisor stops.
_KEPT_BYTES = 4 << 20


def chunks(data: Data) -> Iterator[bytes]:
    """Yields data in pieces that fit a request."""
    for piece in _pieces(data):
        view = memoryview(piece.encode() if isinstance(piece, str) else piece)
        for at in range(0, len(view), _CHUNK_BYTES):
            yield bytes(view[at : at + _CHUNK_BYTES])


def _pieces(data: Data) -> Iterator[str | bytes | bytearray | memoryview]:
    if isinstance(data, str | bytes | bytearray | memoryview):
        yield data
    # Iterating over a file would make a request of each line.
    elif read := getattr(data, "read1", None) or getattr(data, "read", None):
        while piece := read(_CHUNK_BYTES):
            yield piece
    else:
        yield from data


class Input:
    """A command's input, which a resumed call reads again from where the command had got to."""

    def __init__(self, data: Data) -> None:
        self._source = chunks(data)
        self._kept: deque[tuple[int, bytes]] = deque()
        self._length = 0
        self._failure: Exception | None = None
        # The call that broke may still be waiting for the source, and must not hold up what is kept.
        self._reading = threading.Lock()

    @property
    def length(self) -> int:
        """How many bytes have been read from the source."""
        return self._length

    def since(self, offset: int) -> Iterator[bytes]:
        while offset < self._length or self._read_past(offset):
            start, data = next(((s, d) for s, d in reversed(self._kept.copy()) if s <= offset), (0, b""))
            if not data:
                raise EOFError("the command's input cannot be sent again from where it broke off")
            yield data[offset - start :]
            offset = start + len(data)

    def _read_past(self, offset: int) -> bool:
        with self._reading:
            if offset >= self._length and (data := self._next()):
                self._kept.append((self._length, data))
                self._length += len(data)
                while len(self._kept) > 1 and self._length - self._kept[1][0] >= _KEPT_BYTES:
                    self._kept.popleft()
            return offset < self._length

    def _next(self) -> bytes | None:
        # A generator that has raised would seem to the next reader to have ended.
        if self._failure:
            raise self._failure
        try:
            return next(self._source, None)
        except Exception as error:
            self._failure = error
            raise
