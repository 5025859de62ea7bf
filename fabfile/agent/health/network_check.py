"""The built-in trial: each rank sends data to every other and gets it back.

It is run with `python -c`, also on Slurm nodes that have no agent, so it imports nothing of this package.
Its arguments are a token, the seconds of silence that count as a failure, and the ranks' addresses.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket
import struct
import sys
import threading
import time
from typing import NoReturn

_GREETING = struct.Struct("!16sIH")
"""The token, the caller's rank, and its port if it is registering with rank 0."""
_CALLS_AT_ONCE = 8


def _receive(connection: socket.socket, size: int) -> bytes:
    data = bytearray()
    while len(data) < size:
        piece = connection.recv(size - len(data))
        if not piece:
            raise ConnectionError("the other side hung up")
        data += piece
    return bytes(data)


class Rank:
    def __init__(self, token: str, timeout: float, addresses: list[str]) -> None:
        self._token = token.encode()
        self._timeout = timeout
        self._addresses = addresses
        self._names = os.environ["FABFLEET_NODES"].split(",")
        self._rank = int(os.environ["RANK"])
        self._first_port = int(os.environ["MASTER_PORT"])
        # Always many full packets, which a link with the wrong MTU drops.
        self._size = max(2**16, 2**21 // len(addresses))
        self._registered: dict[int, tuple[socket.socket, int]] = {}
        self._arrivals = threading.Semaphore(0)
        self._served = threading.Semaphore(0)

    def run(self) -> None:
        count = len(self._addresses)
        family = socket.AF_INET6 if ":" in self._addresses[self._rank] else socket.AF_INET
        port = 0 if self._rank else self._first_port
        listener = socket.create_server(("", port), family=family, backlog=count + 128)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        ports = self._register(listener.getsockname()[1]) if self._rank else self._announce()
        peers = [(self._rank + step) % count for step in range(1, count)]
        callers = [
            threading.Thread(target=self._exchange, args=[peers[start::_CALLS_AT_ONCE], ports])
            for start in range(min(_CALLS_AT_ONCE, len(peers)))
        ]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        # Without a limit: a peer that cannot get through fails, and that ends the trial.
        for _ in peers:
            self._served.acquire()
        print(f"exchanged {self._size:,} bytes with each of {len(peers)} other nodes")

    def _announce(self) -> tuple[int, ...]:
        others = range(1, len(self._addresses))
        for _ in others:
            self._arrivals.acquire()
        ports = (self._first_port, *(self._registered[rank][1] for rank in others))
        for connection, _ in self._registered.values():
            with connection, contextlib.suppress(OSError):
                connection.sendall(struct.pack(f"!{len(ports)}H", *ports))
        return ports

    def _register(self, port: int) -> tuple[int, ...]:
        give_up = time.monotonic() + 3 * self._timeout
        while True:
            try:
                with socket.create_connection(
                    (self._addresses[0], self._first_port), self._timeout
                ) as connection:
                    connection.sendall(_GREETING.pack(self._token, self._rank, port))
                    connection.settimeout(None)
                    count = len(self._addresses)
                    return struct.unpack(f"!{count}H", _receive(connection, 2 * count))
            except ConnectionRefusedError as error:  # rank 0 may still be starting
                if time.monotonic() > give_up:
                    self._fail(0, error)
                time.sleep(0.05)
            except OSError as error:
                self._fail(0, error)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                threading.Thread(target=self._answer, args=[listener.accept()[0]], daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with contextlib.suppress(OSError):
            token, rank, port = _GREETING.unpack(_receive(connection, _GREETING.size))
            if token == self._token and port:
                self._registered[rank] = connection, port
                self._arrivals.release()
                return
            if token == self._token:
                connection.sendall(_receive(connection, self._size))
                connection.recv(1)  # the caller hangs up once it has all of it
                self._served.release()
        connection.close()

    def _exchange(self, peers: list[int], ports: tuple[int, ...]) -> None:
        data = os.urandom(self._size)
        for peer in peers:
            try:
                with socket.create_connection(
                    (self._addresses[peer], ports[peer]), self._timeout
                ) as connection:
                    connection.sendall(_GREETING.pack(self._token, self._rank, 0) + data)
                    if _receive(connection, self._size) != data:
                        raise ConnectionError("the data came back changed")
            except OSError as error:
                self._fail(peer, error)

    def _fail(self, peer: int, error: OSError) -> NoReturn:
        between = f"{self._names[self._rank]} to {self._names[peer]} ({self._addresses[peer]})"
        os.write(2, f"no data gets through from {between}: {error.strerror or error}\n".encode())
        os._exit(1)


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):  # rank 0 holds a socket for every node
        resource.setrlimit(resource.RLIMIT_NOFILE, (10240, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    Rank(sys.argv[1], float(sys.argv[2]), sys.argv[3].split(",")).run()
