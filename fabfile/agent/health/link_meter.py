"""Measures the latency and throughput from this node to another."""

from __future__ import annotations

import contextlib
import select
import socket
import struct
import threading
import time

from ...protocol.health.link_meter import Listen, MeasureLink, Measurement
from ...protocol.request import handles
from ..session import Session

_TIMEOUT = 4
_PINGS = 20
_SENDING_SECONDS = 0.2
_PING, _FLOOD = b"p", b"f"
_BLOCK = bytes(2**16)


@handles(Listen)
def listen(session: Session, address: str, token: str) -> int:
    listener = socket.create_server(
        (address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET
    )

    def accept() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                connection = listener.accept()[0]
                threading.Thread(target=_serve, args=[connection, token.encode()], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    return int(listener.getsockname()[1])


def _serve(connection: socket.socket, token: bytes) -> None:
    with contextlib.suppress(OSError), connection, connection.makefile("rb") as incoming:
        connection.settimeout(_TIMEOUT)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if incoming.read(len(token)) != token:
            return
        while incoming.read(1) == _PING:
            connection.sendall(_PING)
        # The receiver keeps the time: what the sender has written may still sit in its buffers.
        started, count = time.perf_counter(), 0
        while time.perf_counter() < started + _SENDING_SECONDS and (data := incoming.read1(2**20)):
            count += len(data)
        connection.sendall(f"{count / (time.perf_counter() - started)}\n".encode())
        while incoming.read1(2**20):
            pass


@handles(MeasureLink)
def measure(session: Session, address: str, port: int, token: str) -> Measurement:
    try:
        with socket.create_connection((address, port), _TIMEOUT) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.sendall(token.encode())
            latency = min(_round_trip(connection) for _ in range(_PINGS))
            try:
                rate = _flood(connection)
            except (OSError, ValueError):
                return {"error": "small packets get through and large ones do not. Compare the MTUs"}
    except OSError as error:
        return {"error": error.strerror or str(error)}
    return {"latency_ms": round(latency * 1e3, 3), "throughput_mbit": round(rate * 8 / 1e6, 2)}


def _round_trip(connection: socket.socket) -> float:
    started = time.perf_counter()
    connection.sendall(_PING)
    if connection.recv(1) != _PING:
        raise ConnectionError("something else answered")
    return time.perf_counter() - started


def _flood(connection: socket.socket) -> float:
    """Bytes a second. It sends until the receiver has seen enough."""
    connection.sendall(_FLOOD)
    answer = b""
    while not answer.endswith(b"\n"):
        readable, writable, _ = select.select([connection], [connection], [], _TIMEOUT)
        if readable:
            answer += connection.recv(100) or b"cut\n"
        elif writable:
            connection.send(_BLOCK)
        else:
            raise TimeoutError
    # Drops what is still unsent, which would load the link during the next measurement.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    return float(answer)
