"""Reads the frames that agent/sweep/delivery.py sends, and stages their files under state/incoming/.

It touches nothing else of the run, so it can work on a node's own thread.
"""

import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.files import remove_tree, safe_name
from ..common.wire import write_all
from ..errors import NodeError
from ..protocol.sweep.delivery import BundleListing, DeliveryFrame
from ..protocol.sweep.journal import AttemptRecord, Cursor
from .mailbox import Event

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

SmallFile = tuple[str, int, bytes]
"""A name, a mode and the contents."""


@dataclass
class AttemptsArrived(Event[None]):
    source: str
    journal: str | None
    records: list[AttemptRecord]
    cursor: Cursor
    small_files: dict[str, list[SmallFile]]
    """By attempt, the files that came in a bundle."""
    folders: dict[str, str]
    """By attempt, the staged folder of each other one that has files."""


@dataclass
class OutputArrived(Event[None]):
    source: str
    staged: str
    copy: str
    path: str
    signature: str


Arrival = AttemptsArrived | OutputArrived


class Receiver:
    """Takes one source's frames. `hand_over` must have moved the staged files away when it returns."""

    def __init__(
        self, incoming: Path, source: str, receive: Callable[[], Any], hand_over: Callable[[Arrival], object]
    ) -> None:
        self._source = source
        self._receive = receive
        self._hand_over = hand_over
        self._stage = str(incoming / safe_name(source))
        self._folders: set[str] = set()
        self._small_files: dict[str, list[SmallFile]] = {}

    def __call__(self, frame: DeliveryFrame) -> None:
        if frame[0] == "attempts":
            self._attempts_arrived(frame[1], frame[2], frame[3])
        elif frame[0] == "bundle":
            self._unbundle(frame[1], self._receive())
        elif frame[0] == "output":
            _, copy, path, signature = frame
            if {"", ".", ".."} & set(path.split("/")):
                raise NodeError(f"it sent an output outside the project: {path}")
            self._hand_over(OutputArrived(self._source, f"{self._stage}/output", copy, path, signature))
        elif frame[0] == "folder":
            os.makedirs(self._staged(frame[1]), exist_ok=True)
            self._folders.add(frame[1])
        elif frame[0] == "link":
            os.symlink(frame[2], _unused(self._staged(frame[1])))
        else:
            write_new_file(self._staged(frame[1]), frame[2], iter(self._receive, b""))

    def _attempts_arrived(self, journal: str | None, records: list[AttemptRecord], cursor: Cursor) -> None:
        small, self._small_files = self._small_files, {}
        folders = {r["id"]: self._staged(r["id"]) for r in records if r["files"] and r["id"] not in small}
        self._hand_over(AttemptsArrived(self._source, journal, records, cursor, small, folders))
        self._folders.clear()

    def _unbundle(self, listing: BundleListing, data: bytes) -> None:
        at = 0
        for attempt, files in listing.items():
            self._small_files[attempt] = []
            for name, mode, size in files:
                if "/" in name or name in ("", ".", ".."):
                    raise NodeError(f"it sent a file outside a cell's folder: {name}")
                self._small_files[attempt].append((name, mode, data[at : at + size]))
                at += size

    def _staged(self, path: str) -> str:
        """A path must be inside a folder that was made here, so that no name or link can lead elsewhere."""
        if not self._folders:
            remove_tree(self._stage)
            os.makedirs(self._stage)
            self._folders.add("")
        folder, _, name = path.rpartition("/")
        if folder not in self._folders or name in ("", ".", "..") or path.startswith("/"):
            raise NodeError(f"it sent a file outside a cell's folder: {path}")
        return f"{self._stage}/{path}"


def _unused(path: str) -> str:
    """Names collide where a cell writes its own fabfleet.log, or where this disk ignores letter case."""
    while os.path.lexists(path):
        path += "~"
    return path


def write_new_file(path: str, mode: int, chunks: Iterable[bytes]) -> None:
    mode = mode & 0o777 | 0o600
    try:
        fd = os.open(path, _NEW_FILE, mode)
    except FileExistsError:
        fd = os.open(_unused(path), _NEW_FILE, mode)
    try:
        for chunk in chunks:
            write_all(fd, chunk)
    finally:
        os.close(fd)
