"""The frames that the controller and the agent exchange: a kind, a length, then JSON or plain bytes."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

CHUNK = 2**18
_MESSAGE, _BYTES = b"J", b"B"
_HEADER = 5

BEAT = b"H\0\0\0\0"
"""A whole frame that says only that its sender is alive. Receiving skips it."""


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


class Wire:
    """Sends and receives frames. `read` returns no bytes at the end, and receiving then raises EOFError."""

    def __init__(self, read: Callable[[], bytes], write: Callable[[bytes], None]) -> None:
        self._read = read
        self._write = write
        self._incoming = bytearray()
        self._outgoing = bytearray()

    def send(self, message: Any, *, flush: bool = True) -> None:
        self._put(_MESSAGE, json.dumps(message, separators=(",", ":")).encode(), flush)

    def send_bytes(self, data: bytes, *, flush: bool = True) -> None:
        self._put(_BYTES, data, flush)

    def send_stream(self, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if chunk:
                self.send_bytes(chunk, flush=False)
        self.send_bytes(b"")

    def _put(self, kind: bytes, payload: bytes, flush: bool) -> None:
        self._outgoing += kind + len(payload).to_bytes(4, "big")
        if flush or len(self._outgoing) + len(payload) >= CHUNK:
            data, self._outgoing = b"".join([self._outgoing, payload]), bytearray()
            self._write(data)
        else:
            self._outgoing += payload

    def has_frame(self) -> bool:
        incoming = self._incoming
        return len(incoming) >= _HEADER + int.from_bytes(incoming[1:_HEADER], "big")

    def fill(self) -> None:
        """Reads once. For loops that wait on several files at a time."""
        data = self._read()
        if not data:
            raise EOFError
        self._incoming += data

    def receive(self) -> Any:
        """The next frame: bytes as they are, JSON parsed."""
        while not self.has_frame() or self._incoming.startswith(BEAT):
            if self._incoming.startswith(BEAT):
                del self._incoming[:_HEADER]
            elif self._incoming[:1] in (b"", _MESSAGE, _BYTES, BEAT[:1]):
                self.fill()
            else:
                raise EOFError
        end = _HEADER + int.from_bytes(self._incoming[1:_HEADER], "big")
        is_message = self._incoming[0] == _MESSAGE[0]
        payload = bytes(memoryview(self._incoming)[_HEADER:end])
        del self._incoming[:end]
        return json.loads(payload.decode()) if is_message else payload

    def receive_stream(self) -> Iterator[bytes]:
        while chunk := self.receive():
            yield chunk
