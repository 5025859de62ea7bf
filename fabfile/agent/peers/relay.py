"""A node's place in a relay: it takes files from the controller or another node, and serves them to the next.

A caller sends the offset that it has of each file, and gets the frames of common/copy_source.py.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import zlib

from ...common.copy_source import Present
from ...common.errors import RefusedError, describe
from ...common.wire import CHUNK, Wire
from ...protocol.peers.links import Endpoint, LinkSettings, Route
from ...protocol.peers.relay import (
    PACKED,
    BeginPull,
    CloseRelay,
    FeedRelay,
    FindSamples,
    OpenRelay,
    RelayState,
    ServeRelay,
    StopPull,
    WatchRelay,
)
from ...protocol.request import handles
from ..session import Session
from .dialer import Dialer, LinkError
from .listener import Listener
from .relay_files import RelayFiles, WrongFramesError

_WATCH_SECONDS = 0.2
_LEAST_PATIENCE = 2
_SEARCHED_BYTES = 2**22
"""How far from its place in the new file a sample is looked for in the old one."""


def _wire(link: socket.socket) -> Wire:
    return Wire(lambda: link.recv(CHUNK), link.sendall)


class _Pull(threading.Thread):
    def __init__(
        self,
        files: RelayFiles,
        settings: LinkSettings,
        routes: list[Route],
        wanted: dict[str, tuple[int, str]],
    ) -> None:
        super().__init__(daemon=True)
        self._files, self._routes, self._wanted = files, routes, wanted
        self._dialer = Dialer(settings)
        self._patience = max(settings["timeout"], _LEAST_PATIENCE)
        self._writing = threading.Lock()
        self._is_wanted = True
        self.trouble: str | None = None
        self.own_failure: OSError | None = None

    def run(self) -> None:
        try:
            with self._dial() as link:
                self._fetch(link)
        except socket.timeout:
            self.trouble = f"it gave no answer for {self._patience:g} s"
        except (EOFError, OSError):
            self.trouble = "the link was lost"
        except (LinkError, WrongFramesError, ValueError) as error:
            self.trouble = str(error)

    def _dial(self) -> socket.socket:
        errors = []
        for route in self._routes:
            try:
                return self._dialer.dial(route)
            except LinkError as error:
                errors.append(error)
        raise errors[0]

    def _fetch(self, link: socket.socket) -> None:
        link.settimeout(self._patience)
        wire, hashes = _wire(link), {path: sha256 for path, (_, sha256) in self._wanted.items()}
        wire.send({path: offset for path, (offset, _) in self._wanted.items()})
        while hashes:
            frame = wire.receive()
            with self._writing:
                if not self._is_wanted:
                    return
                try:
                    if frame:
                        self._files.take(frame, hashes)
                except OSError as error:  # such as a full disk, which no other source would mend
                    self.own_failure = error
                    return

    def stop(self) -> None:
        """It writes nothing after this."""
        with self._writing:
            self._is_wanted = False
        self._dialer.close()


class _Relay:
    def __init__(self, files: RelayFiles, lease: float) -> None:
        self.files = files
        self.pull: _Pull | None = None
        self.heard_at = time.monotonic()
        self._lease = lease
        self._listening: threading.Thread | None = None
        self._closing = threading.Event()

    def listen(self, alias: str, settings: LinkSettings) -> Endpoint:
        listener = Listener(
            alias,
            settings,
            lambda link: threading.Thread(target=self._serve, args=[link], daemon=True).start(),
        )

        def close_in_time() -> None:
            # A controller that sleeps, or is cut off, leaves its login open for hours.
            while not self._closing.wait(1) and time.monotonic() - self.heard_at < self._lease:
                pass
            self._closing.set()
            listener.close()

        self._listening = threading.Thread(target=close_in_time, daemon=True)
        self._listening.start()
        return listener.endpoint

    def _serve(self, link: socket.socket) -> None:
        with link, contextlib.suppress(EOFError, OSError, ValueError):
            link.settimeout(self._lease)
            wire = _wire(link)
            for path, offset in wire.receive().items():
                for frame in self.files.frames(path, offset):
                    if self._closing.is_set():
                        return
                    wire.send_bytes(frame, flush=not frame)
            wire.send_bytes(b"")
            link.recv(1)  # closing first could discard what is still on its way

    def state(self) -> RelayState:
        pull, files = self.pull, self.files
        is_pulling = bool(pull and pull.is_alive())  # first, so that an ended pull's files are all named
        if pull and pull.own_failure:
            raise RefusedError(describe(pull.own_failure))
        return RelayState(
            settled={path: files.settled.pop(path) for path in list(files.settled)},
            counts=files.counts.copy(),
            is_pulling=is_pulling,
            trouble=pull.trouble if pull else None,
            differing=files.differing,
        )

    def stop_pull(self) -> None:
        if self.pull:
            self.pull.stop()
        self.pull = self.files.differing = None

    def close(self) -> None:
        self._closing.set()
        self.stop_pull()
        if self._listening:
            self._listening.join()
        self.files.close()


def _relay(session: Session) -> _Relay:
    relay: _Relay = session.kept["relay"]
    relay.heard_at = time.monotonic()
    return relay


@handles(OpenRelay)
def open_relay(
    session: Session, top: str, files: dict[str, tuple[int, int]], parts: list[str] | None, lease: float
) -> None:
    relay = session.kept["relay"] = _Relay(RelayFiles(top, files, parts), lease)
    session.on_exit.append(relay.close)


@handles(ServeRelay)
def serve(session: Session, settings: LinkSettings) -> Endpoint:
    return _relay(session).listen(session.alias, settings)


@handles(StopPull)
def stop_pull(session: Session) -> dict[str, Present]:
    _relay(session).stop_pull()
    return _relay(session).files.parts()


@handles(BeginPull)
def begin_pull(
    session: Session, settings: LinkSettings, routes: list[Route], files: dict[str, tuple[int, str]]
) -> None:
    relay = _relay(session)
    relay.pull = _Pull(relay.files, settings, routes, files)
    relay.pull.start()


@handles(FeedRelay)
def feed(session: Session) -> RelayState:
    try:
        for frame in session.wire.receive_stream():
            _relay(session).files.take(zlib.decompress(frame[1:]) if frame[:1] == PACKED else frame)
    except WrongFramesError as error:
        raise RefusedError(str(error)) from None
    return _relay(session).state()


@handles(WatchRelay)
def watch(session: Session) -> RelayState:
    relay = _relay(session)
    if relay.pull:
        relay.pull.join(_WATCH_SECONDS)
    return relay.state()


@handles(CloseRelay)
def close_relay(session: Session) -> None:
    relay = session.kept.pop("relay")
    session.on_exit.remove(relay.close)
    relay.close()


@handles(FindSamples)
def find_samples(session: Session, samples: list[tuple[str, int, str]]) -> int:
    found = 0
    for path, offset, sample in samples:
        with contextlib.suppress(OSError), open(os.path.join(session.workdir, path), "rb") as file:
            file.seek(max(0, offset - _SEARCHED_BYTES))
            found += bytes.fromhex(sample) in file.read(2 * _SEARCHED_BYTES)
    return found
