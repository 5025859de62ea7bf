"""The TCP connections between the nodes of a detached job: one from each node to the first.

The first node listens only until all have joined. Every message is signed with a key that the controller
gave the nodes for this one job. The signature covers the sender, the receiver and the message's number, so
nothing can be replayed, reordered or sent back.
"""

from __future__ import annotations

import contextlib
import hmac
import json
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from ...common.errors import RefusedError, describe
from ...common.wire import CHUNK
from ...protocol.gang.supervisor import Rendezvous

_JOIN_SECONDS = 120
_MAX_STRANGERS = 64
_MAX_MESSAGE = 2**28
_NUMBER, _SIGNATURE = 4, 32
_HEADER = _NUMBER + _SIGNATURE
"""A number, and a signature. The number is a message's length or, in a node's greeting, its position."""

Wait = Callable[[Iterable[int], float], "set[int]"]
"""Waits once for some files, and returns those that can be read. It raises to give up."""


class LinkLostError(Exception):
    pass


class _Link:
    def __init__(self, connection: socket.socket, key: bytes, here: int, there: int, alias: str) -> None:
        self.connection = connection
        self._key, self._here, self._there, self._alias = key, here, there, alias
        self._sent = self._received = 0
        self._incoming = bytearray()
        connection.settimeout(1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if idle := getattr(socket, "TCP_KEEPIDLE", None) or getattr(socket, "TCP_KEEPALIVE", None):
            connection.setsockopt(socket.IPPROTO_TCP, idle, 60)

    def send(self, payload: bytes, wait: Wait) -> None:
        self._sent += 1
        signature = _sign(self._key, self._here, self._there, self._sent, payload)
        unsent = memoryview(len(payload).to_bytes(_NUMBER, "big") + signature + payload)
        while unsent:
            try:
                unsent = unsent[self.connection.send(unsent) :]
            except socket.timeout:
                pass
            except OSError:
                raise self._lost() from None
            wait((), 0)

    def read(self) -> list[bytes]:
        """The messages that one read completes."""
        data, incoming, payloads = b"", self._incoming, []
        with contextlib.suppress(OSError):
            data = self.connection.recv(CHUNK)
        if not data:
            raise self._lost()
        incoming += data
        while len(incoming) >= _HEADER:
            end = _HEADER + int.from_bytes(incoming[:_NUMBER], "big")
            if len(incoming) < end <= _MAX_MESSAGE:
                break
            self._received += 1
            payloads.append(bytes(incoming[_HEADER:end]))
            expected = _sign(self._key, self._there, self._here, self._received, payloads[-1])
            if not hmac.compare_digest(expected, incoming[_NUMBER:_HEADER]):
                raise LinkLostError(f"a message on the link to {self._alias} had a wrong signature")
            del incoming[:end]
        return payloads

    def _lost(self) -> LinkLostError:
        return LinkLostError(f"the link to {self._alias} was lost")


def _sign(key: bytes, sender: int, receiver: int, number: int, payload: bytes = b"") -> bytes:
    return hmac.digest(key, f"{sender} {receiver} {number} ".encode() + payload, "sha256")


class PeerMonitor:
    def __init__(self, rendezvous: Rendezvous, alias: str, wait: Wait) -> None:
        address, port, self._nodes = rendezvous["address"], rendezvous["port"], rendezvous["nodes"]
        self._key = bytes.fromhex(rendezvous["key"])
        self._wait = wait
        self._listener: socket.socket | None = None
        self._links: dict[int, _Link] = {}
        self._messages: deque[bytes] = deque()
        position = self._nodes.index(alias)
        self.is_first = not position
        self.others = len(self._nodes) - 1
        try:
            if position:
                connection = socket.create_connection((address, port), timeout=20)
                connection.sendall(position.to_bytes(_NUMBER, "big") + _sign(self._key, position, 0, 0))
                self._links[0] = _Link(connection, self._key, position, 0, self._nodes[0])
            elif self.others:
                family = socket.AF_INET6 if ":" in address else socket.AF_INET
                here = address if address.startswith("127.") else ""
                backlog = self.others + _MAX_STRANGERS
                self._listener = socket.create_server((here, port), family=family, backlog=backlog)
                self._listener.setblocking(False)
        except OSError as error:
            raise RefusedError(f"cannot link the nodes through {address}:{port}: {describe(error)}") from None

    def admit_all(self) -> None:
        """On the first node, returns once the others have joined. Strangers are dropped, the oldest first."""
        if not self._listener:
            return
        give_up = time.monotonic() + _JOIN_SECONDS
        greetings: dict[socket.socket, bytes] = {}
        try:
            while missing := [at for at in range(1, len(self._nodes)) if at not in self._links]:
                if time.monotonic() > give_up:
                    raise LinkLostError(f"{self._nodes[missing[0]]} never linked up with {self._nodes[0]}")
                readable = self._wait([each.fileno() for each in (self._listener, *greetings)], 5)
                for caller in [each for each in greetings if each.fileno() in readable]:
                    self._read_greeting(caller, greetings, missing)
                with contextlib.suppress(OSError):
                    greetings[self._listener.accept()[0]] = b""
                if len(greetings) > self.others + _MAX_STRANGERS:
                    oldest = next(iter(greetings))
                    del greetings[oldest]
                    oldest.close()
        finally:
            for each in (self._listener, *greetings):
                each.close()

    def _read_greeting(
        self, caller: socket.socket, greetings: dict[socket.socket, bytes], missing: list[int]
    ) -> None:
        data = b""
        with contextlib.suppress(OSError):
            data = caller.recv(_HEADER - len(greetings[caller]))
        greeting = greetings[caller] = greetings[caller] + data
        if data and len(greeting) < _HEADER:
            return
        del greetings[caller]
        position = int.from_bytes(greeting[:_NUMBER], "big")
        if position in missing and hmac.compare_digest(greeting[_NUMBER:], _sign(self._key, position, 0, 0)):
            missing.remove(position)
            self._links[position] = _Link(caller, self._key, 0, position, self._nodes[position])
        else:
            caller.close()

    def send(self, message: Any) -> None:
        """From the first node to all the others, or from another to the first. Bytes arrive as bytes."""
        payload = b"B" + message if isinstance(message, bytes) else b"J" + json.dumps(message).encode()
        for link in self._links.values():
            link.send(payload, self._wait)

    def receive(self, timeout: float) -> Any:
        """The next message, or None if one wait brings none."""
        if not self._messages:
            links = {link.connection.fileno(): link for link in self._links.values()}
            for fd in self._wait(links, timeout) & links.keys():
                self._messages += links[fd].read()
        if not self._messages:
            return None
        payload = self._messages.popleft()
        return payload[1:] if payload[:1] == b"B" else json.loads(payload[1:])

    def close(self) -> None:
        for link in self._links.values():
            link.connection.close()
        if self._listener:
            self._listener.close()
