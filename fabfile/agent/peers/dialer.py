"""Opens links to other nodes' listeners."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...common.environment import quote
from ...common.errors import describe
from ...common.wire import Wire
from ...protocol.peers import LinkSettings, Route
from .listener import GREETING, tls_context

if TYPE_CHECKING:
    import ssl


_LAN_SECONDS = 2.5
_SSH_SECONDS = 4
"""These limit only the first answer, so that a firewall which drops packets is soon noticed."""
_LONGEST_LOGIN = 10
_TIMEOUTS_BETWEEN_WAKES = 2
_SECONDS_AFTER_A_REFUSAL = 3600
"""A login that a node has refused is seldom tried again, since sites ban an address for a few such tries."""
_SSH_OPTIONS = (
    *("BatchMode=yes", "RequestTTY=no", "RemoteCommand=none", "ClearAllForwardings=yes"),
    *("ForwardAgent=no", "ForwardX11=no", "ControlMaster=no", "ControlPath=none", "ServerAliveCountMax=2"),
)


class LinkError(Exception):
    def __init__(self, message: str, *, is_forbidden: bool = False) -> None:
        super().__init__(message)
        self.is_forbidden = is_forbidden
        """Whether this node's own system refused the attempt, which says nothing about the other node."""


class Dialer:
    """Opens links by LAN, ssh or local socket. Any thread may use it."""

    def __init__(self, settings: LinkSettings, lan_seconds: float = _LAN_SECONDS) -> None:
        self._certificate = settings["certificate"]
        self._timeout = settings["timeout"]
        self._lan_seconds = min(self._timeout, lan_seconds)
        self._clients: list[subprocess.Popen[bytes]] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._wake_at: dict[str, float] = {}

    @functools.cached_property
    def _context(self) -> ssl.SSLContext:
        return tls_context(self._certificate, is_server=False)

    def dial(self, route: Route) -> socket.socket:
        """A blocking socket to a listener that has accepted us."""
        if route[0] == "ssh":
            return self._over_ssh(route[1], route[2])
        link = None
        try:
            if route[0] == "lan":
                link = socket.create_connection((route[1], route[2]), self._lan_seconds)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                link.settimeout(max(self._timeout, _LONGEST_LOGIN))
                link = self._context.wrap_socket(link)
            else:
                link = socket.socket(socket.AF_UNIX)
                link.connect(route[1])
            return self._greeted(link)
        except OSError as error:
            if link:
                link.close()
            # This is how macOS's Local Network privacy refuses a process whose login has ended.
            is_forbidden = sys.platform == "darwin" and error.errno == errno.EHOSTUNREACH
            raise LinkError(f"its port on {route[1]}: {describe(error)}", is_forbidden=is_forbidden) from None

    def dial_any(self, routes: Sequence[Route]) -> socket.socket:
        """As `dial`, by the first of the routes that works."""
        errors = []
        for route in routes:
            try:
                return self.dial(route)
            except LinkError as error:
                errors.append(error)
        is_forbidden = bool(errors) and all(error.is_forbidden for error in errors)
        raise LinkError("; ".join(map(str, errors)), is_forbidden=is_forbidden)

    def wake(self, routes: Sequence[Route], secrets: object) -> socket.socket | None:
        """Logs in to a node whose process has gone, and hands `secrets` to the program that starts it again.

        That program greets twice: when it is ready for the secrets, and when it has done its work.
        """
        for route in routes:
            if time.monotonic() >= self._wake_at.get(str(route), 0):
                try:
                    with contextlib.ExitStack() as unless_done:
                        link = unless_done.enter_context(self.dial(route))
                        Wire(bytes, link.sendall).send(secrets)
                        self._greeted(link)
                        unless_done.pop_all()
                        return link
                except (LinkError, OSError) as error:
                    is_refused = re.search("Permission denied|verification failed|Too many auth", str(error))
                    pause = (
                        _SECONDS_AFTER_A_REFUSAL if is_refused else _TIMEOUTS_BETWEEN_WAKES * self._timeout
                    )
                    self._wake_at[str(route)] = time.monotonic() + pause
        return None

    def _greeted(self, link: socket.socket) -> socket.socket:
        """Waits for the listener's greeting, skipping whatever login scripts print before it."""
        link.settimeout(max(self._timeout, _LONGEST_LOGIN))
        heard = b""
        while heard != GREETING:
            if not (byte := link.recv(1)):
                raise ConnectionError("the link was closed")
            heard = (heard + byte)[-len(GREETING) :]
        link.settimeout(None)
        return link

    def _over_ssh(self, destination: list[str], bridge: list[str]) -> socket.socket:
        options = [
            *_SSH_OPTIONS,
            f"ConnectTimeout={math.ceil(min(self._timeout, _SSH_SECONDS))}",
            f"ServerAliveInterval={math.ceil(self._timeout)}",
        ]
        argv = [
            "ssh",
            *(word for option in options for word in ("-o", option)),
            *destination,
            "/bin/sh",
            "-s",
        ]
        env = dict(os.environ)
        if "SSH_CONNECTION" in env:  # a forwarded agent leaves with the controller, so it must not count
            env.pop("SSH_AUTH_SOCK", None)
        link, theirs = socket.socketpair()
        with tempfile.TemporaryFile() as errors:
            try:
                with theirs, self._lock:
                    if self._is_closed:
                        raise ConnectionError("the link is no longer wanted")
                    fd = theirs.fileno()
                    client = subprocess.Popen(
                        argv, stdin=fd, stdout=fd, stderr=errors, env=env, start_new_session=True
                    )
                    self._clients = [each for each in self._clients if each.poll() is None] + [client]
                # The login shell may be any shell, so it sees only `/bin/sh -s`.
                link.sendall(f"exec {' '.join(map(quote, bridge))}\n".encode(errors="surrogateescape"))
                return self._greeted(link)
            except OSError as error:
                link.close()
                errors.seek(0)
                said = errors.read().decode(errors="replace").strip().splitlines()[-1:] or [describe(error)]
                why = said[0].removeprefix("ssh: ").rstrip(".")
                raise LinkError(f"ssh {' '.join(destination)}: {why}") from None

    def close(self, patience: float = 0) -> None:
        """Ends its ssh clients. Those whose links are closed get `patience` seconds to deliver the rest."""
        with self._lock:
            self._is_closed = True
        deadline = time.monotonic() + patience
        for client in self._clients:
            try:
                client.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(client.pid, signal.SIGKILL)
                client.wait()
