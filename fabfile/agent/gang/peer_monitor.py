"""Lets a detached gang end together, through an idle TCP connection from each node to the first node.

A supervisor sends DONE once its own work has ended well, and closes the connection on a failure. The first
node sends DONE when all are done, and closes every connection when one fails. It listens only until all
have joined.
"""

from __future__ import annotations

import contextlib
import socket
import time

from ...common.errors import RefusedError, describe
from ...protocol.gang.supervisor import Rendezvous

_DONE = b"."
_JOIN_SECONDS = 120


class PeerMonitor:
    def __init__(self, rendezvous: Rendezvous) -> None:
        address, port, peers = rendezvous["address"], rendezvous["port"], rendezvous["peers"]
        self._token = rendezvous["token"].encode()
        self._is_first = peers is not None
        self._missing = peers or 0
        self._join_by = time.monotonic() + _JOIN_SECONDS
        self._listener: socket.socket | None = None
        self._received: dict[socket.socket, bytes] = {}
        self._joined: set[socket.socket] = set()
        self.all_done = False
        self._broken = False
        self._said_done = False
        try:
            if peers:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                here = address if address.startswith("127.") else ""
                self._listener = socket.create_server((here, port), family=family, backlog=peers + 8)
            elif peers is None:
                peer = socket.create_connection((address, port), timeout=20)
                peer.sendall(self._token)
                self._add(peer)
        except OSError as error:
            raise RefusedError(f"cannot link the nodes through {address}:{port}: {describe(error)}") from None

    def _add(self, peer: socket.socket) -> None:
        peer.settimeout(None)
        peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        idle = getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None)
        if idle:
            peer.setsockopt(socket.IPPROTO_TCP, idle, 60)
        self._received[peer] = b""

    def files(self) -> list[int]:
        return [each.fileno() for each in (*self._received, self._listener) if each]

    def receive(self, readable: set[int]) -> None:
        for peer in [peer for peer in self._received if peer.fileno() in readable]:
            self._read(peer)
        if self._listener and self._listener.fileno() in readable:
            with contextlib.suppress(OSError):
                self._add(self._listener.accept()[0])
        if self._listener and not self._missing:
            self._listener.close()
            self._listener = None

    def _read(self, peer: socket.socket) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = peer.recv(100)
        received = self._received[peer] = self._received[peer] + data
        if not self._is_first:
            self.all_done = data == _DONE
            self._broken = True
        elif received.startswith(self._token):
            self._missing -= peer not in self._joined
            self._joined.add(peer)
            self._broken |= not data
        elif not data or not self._token.startswith(received):  # It is not one of ours.
            del self._received[peer]
            peer.close()

    def is_over(self, done_here: bool) -> bool:
        if self._is_first:
            if self._missing:
                return self._broken or time.monotonic() > self._join_by
            self.all_done = done_here and all(self._received[peer].endswith(_DONE) for peer in self._joined)
        if not self._said_done and (self.all_done if self._is_first else done_here):
            self._said_done = True
            for peer in self._received:
                with contextlib.suppress(OSError):
                    peer.sendall(_DONE)
        return self._broken or self.all_done

    def close(self) -> None:
        for each in (*self._received, self._listener):
            if each:
                each.close()
