"""Lets a detached gang end together: one idle TCP connection from each node's keeper to the first node's.

A keeper sends DONE once its own work has ended well, and hangs up on a failure. The first node's keeper sends
DONE when all are done, hangs up on all when one fails, and listens only until all have joined.
"""

from __future__ import annotations

import contextlib
import socket
import time

from ...common.errors import RefusedError, describe

_DONE = b"."
_JOIN_SECONDS = 120


class PeerMonitor:
    def __init__(self, address: str, port: int, token: str, guests: int | None) -> None:
        """`guests` is the number of other nodes for the first node, and None for those."""
        self._token = token.encode()
        self._is_host = guests is not None
        self._missing = guests or 0
        self._join_by = time.monotonic() + _JOIN_SECONDS
        self._listener: socket.socket | None = None
        self._heard: dict[socket.socket, bytes] = {}
        self._joined: set[socket.socket] = set()
        self.all_done = False
        self._broken = False
        self._said_done = False
        try:
            if guests:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                here = address if address.startswith("127.") else ""
                self._listener = socket.create_server((here, port), family=family, backlog=guests + 8)
            elif guests is None:
                line = socket.create_connection((address, port), timeout=20)
                line.sendall(self._token)
                self._add(line)
        except OSError as error:
            raise RefusedError(f"cannot link the nodes through {address}:{port}: {describe(error)}") from None

    def _add(self, line: socket.socket) -> None:
        line.settimeout(None)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)
        if idle:
            line.setsockopt(socket.IPPROTO_TCP, idle, 60)
        self._heard[line] = b""

    def files(self) -> list[int]:
        return [each.fileno() for each in (*self._heard, self._listener) if each]

    def hear(self, readable: set[int]) -> None:
        for line in [line for line in self._heard if line.fileno() in readable]:
            self._read(line)
        if self._listener and self._listener.fileno() in readable:
            with contextlib.suppress(OSError):
                self._add(self._listener.accept()[0])
        if self._listener and not self._missing:
            self._listener.close()
            self._listener = None

    def _read(self, line: socket.socket) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = line.recv(100)
        heard = self._heard[line] = self._heard[line] + data
        if not self._is_host:
            self.all_done = data == _DONE
            self._broken = True
        elif heard.startswith(self._token):
            self._missing -= line not in self._joined
            self._joined.add(line)
            self._broken |= not data
        elif not data or not self._token.startswith(heard):  # a stranger
            del self._heard[line]
            line.close()

    def is_over(self, done_here: bool) -> bool:
        if self._is_host:
            if self._missing:
                return self._broken or time.monotonic() > self._join_by
            self.all_done = done_here and all(self._heard[line].endswith(_DONE) for line in self._joined)
        if not self._said_done and (self.all_done if self._is_host else done_here):
            self._said_done = True
            for line in self._heard:
                with contextlib.suppress(OSError):
                    line.sendall(_DONE)
        return self._broken or self.all_done

    def close(self) -> None:
        for each in (*self._heard, self._listener):
            if each:
                each.close()
