"""This node's addresses and ports, and whether it can reach another node's."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
import socket
import sys
import threading
from typing import Any

from ...common import processes
from ...common.errors import RefusedError
from ..facts import login_address
from ..reservations import Reservation, Reservations
from ..session import Session

_IFF_UP = 1
_LISTEN = "0A"
_PORT_LEDGER = "@ports"
"""Not a node's own ledger, since several nodes may be one machine."""


def describe(session: Session, lan_ip: str | None) -> dict[str, Any]:
    """`machine` is the same for nodes that share their loopback."""
    namespace = os.readlink("/proc/self/ns/net") if os.path.exists("/proc/self/ns/net") else ""
    if lan_ip and ":" not in lan_ip:
        try:
            lan_ip = socket.gethostbyname(lan_ip)
        except OSError:
            raise RefusedError(
                f"its lan_ip, {lan_ip}, is neither an address nor a name known there"
            ) from None
    return {
        "machine": f"{processes.boot_id() or socket.gethostname()} {namespace}",
        "interfaces": interfaces(),
        "login_ip": login_address(session) or "",
        "lan_ip": lan_ip,
    }


def interfaces() -> list[tuple[str, str, int]]:
    """Name, IPv4 address and prefix length of each that is up. The C library tells it, on macOS too."""
    try:
        import ctypes
    except ImportError:
        return []

    class Interface(ctypes.Structure):
        _fields_ = (
            ("next", ctypes.c_void_p),
            ("name", ctypes.c_char_p),
            ("flags", ctypes.c_uint),
            ("address", ctypes.c_void_p),
            ("mask", ctypes.c_void_p),
        )

    library, first, found = ctypes.CDLL(None), ctypes.c_void_p(), []
    if library.getifaddrs(ctypes.byref(first)):
        return []
    at = first.value
    while at:
        each = Interface.from_address(at)
        at = each.next
        if each.address and each.mask and each.flags & _IFF_UP:
            parsed = parse_address(ctypes.string_at(each.address, 8), ctypes.string_at(each.mask, 8))
            if parsed:
                found.append((os.fsdecode(each.name), *parsed))
    library.freeifaddrs(first)
    return found


def parse_address(address: bytes, mask: bytes, platform: str = sys.platform) -> tuple[str, int] | None:
    """From the first bytes of two `struct sockaddr`. BSD's begin with their length, and cut a mask short."""
    is_linux = platform == "linux"
    if (int.from_bytes(address[:2], sys.byteorder) if is_linux else address[1]) != socket.AF_INET:
        return None
    bits = mask[4:8] if is_linux else mask[4 : mask[0]]
    return socket.inet_ntoa(address[4:8]), sum(bin(byte).count("1") for byte in bits)


def open_beacon(session: Session, token: str) -> int:
    """Answers every connection with `token`, so that a caller knows which node it has reached."""
    listener = socket.create_server(("", 0), backlog=512)
    listener.settimeout(0.02)
    closing = threading.Event()

    def answer() -> None:
        with listener:
            while not closing.is_set():
                with contextlib.suppress(OSError), listener.accept()[0] as caller:
                    caller.sendall(token.encode())

    port: int = listener.getsockname()[1]
    thread = threading.Thread(target=answer, daemon=True)
    thread.start()
    session.kept["beacon"] = closing, thread
    return port


def close_beacon(session: Session) -> None:
    closing, thread = session.kept.pop("beacon")
    closing.set()
    thread.join()


def dial(session: Session, beacons: list[tuple[str, int, str]], patience: float) -> list[bool]:
    """For each address, port and token, whether that beacon answered."""
    answered = [False] * len(beacons)

    def call(position: int, address: str, port: int, token: str) -> None:
        with contextlib.suppress(OSError), socket.socket() as line:
            line.settimeout(patience)
            line.connect((address, port))
            answered[position] = line.recv(100) == token.encode()

    threads = [threading.Thread(target=call, args=(at, *beacon)) for at, beacon in enumerate(beacons)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return answered


def free_port(session: Session, start: int) -> int:
    """The first one from `start` on. No other login is given it while this one lasts."""
    if "ports" not in session.kept:
        ledger = Reservations(_PORT_LEDGER)
        with ledger.locked():
            session.kept["ports"] = (
                ledger,
                Reservation(ledger, processes.new_mark(), os.getpid(), "ports", ports=[]),
            )
    ledger, mine = session.kept["ports"]
    with ledger.locked():
        given = {port for entry in ledger.entries() for port in entry["ports"]}
        for port in itertools.chain(range(start, 65536), range(1024, start)):
            if port not in given and _can_bind(port):
                mine.update(ports=[*mine.fields["ports"][-500:], port])
                return port
    raise RefusedError("no port is free")


def _can_bind(port: int) -> bool:
    # Without SO_REUSEADDR, which the program that gets the port may not set either.
    for family in (socket.AF_INET, socket.AF_INET6):
        try:
            with socket.socket(family) as trial:
                trial.bind(("", port))
        except OSError as error:
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                return False
    return True


def is_listening(port: int) -> bool:
    """Read from the system's table of sockets: a connection might be taken for a worker."""
    if not processes.HAS_PROC:
        return listens_in_netstat(processes.output_of("netstat", "-an", "-p", "tcp"), port)
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/self/net/{table}") as rows:
            for row in rows:
                _, local, _, state, _ = row.split(None, 4)
                if state == _LISTEN and local.endswith(f":{port:04X}"):
                    return True
    return False


def listens_in_netstat(table: str, port: int) -> bool:
    return bool(re.search(rf"^tcp\S* +\d+ +\d+ +\S+[.:]{port} +\S+ +LISTEN", table, re.M))
