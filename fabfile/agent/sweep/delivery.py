"""Sends finished attempts and output files to the controller. sweep/collector.py is the other end.

["folder", path]   ["link", path, target]   ["file", path, mode], then its bytes, then no bytes
["output", copy, path, signature]           the file just sent as "output" is one of `outputs`
["bundle", {id: [[name, mode, size], ...]}] then their bytes in one frame: attempts with only a few small files
["attempts", journal, records, cursor]      these attempts' files, under their ids, have all been sent
"""

from __future__ import annotations

import json
import os
import stat
import zlib
from typing import Any

from ...common.files import whole_lines
from ...common.wire import CHUNK, Wire
from ...protocol.sweep.delivery import LOG_NAME
from ..deploy.mirror import signature
from ..deploy.snapshot import finished_copies, outputs_of
from .journal import attempt_path

_BATCH = 500
_SMALL_FILES, _SMALL_BYTES = 16, 2**14


def cursor_at(fd: int, offset: int) -> list[int]:
    """A place in a journal, with a checksum that tells if a power cut has rewritten what came before."""
    return [offset, zlib.crc32(os.pread(fd, min(offset, 256), max(0, offset - 256)))]


def checked_offset(fd: int, cursor: list[int] | None) -> int:
    return cursor[0] if cursor and cursor_at(fd, cursor[0]) == cursor else 0


class _Bundle:
    """Small attempts travel together, since a frame for each file would cost more than the file."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._listing: dict[str, list[tuple[str, int, int]]] = {}
        self.data = bytearray()

    def add(self, attempt: str, paths: list[tuple[str, str]]) -> bool:
        """Whether all are plain, small and readable. `paths` are names and where they are."""
        listing, contents = [], []
        try:
            for name, path in paths:
                info = os.lstat(path)
                if not stat.S_ISREG(info.st_mode) or info.st_size > _SMALL_BYTES:
                    return False
                fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
                try:
                    contents.append(os.read(fd, info.st_size))
                finally:
                    os.close(fd)
                if len(contents[-1]) != info.st_size:
                    return False
                listing.append((name, info.st_mode & 0o777, info.st_size))
        except OSError:
            return False
        self._listing[attempt] = listing
        self.data += b"".join(contents)
        return True

    def send(self) -> None:
        if self._listing:
            self._wire.send(["bundle", self._listing], flush=False)
            self._wire.send_bytes(bytes(self.data), flush=False)
            self._listing, self.data = {}, bytearray()


def send_attempts(wire: Wire, name: str | None, folder: str, fd: int, start: int, end: int) -> None:
    """Those that ended between two offsets of the journal in `folder`. One without a name is read only once."""
    records: list[dict[str, Any]] = []
    at = start
    size = 0
    bundle = _Bundle(wire)
    for line in whole_lines(fd, start):
        if at >= end:
            break
        at += len(line) + 1
        if line.startswith(b'["end",') and (record := _parse(line)):
            record["files"] = record.get("files", True) and _send_attempt(wire, bundle, folder, record["id"])
            records.append(record)
            size += len(line)
        if len(records) >= _BATCH or size + len(bundle.data) > CHUNK:
            bundle.send()
            wire.send(["attempts", name, records, cursor_at(fd, at)])
            records, size = [], 0
    if at > start:
        bundle.send()
        wire.send(["attempts", name, records, cursor_at(fd, at)], flush=False)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record: dict[str, Any] = json.loads(line)[1]
    except ValueError:
        return None
    return record


def _send_attempt(wire: Wire, bundle: _Bundle, folder: str, attempt: str) -> bool:
    path = attempt_path(folder, attempt)
    has_log = os.access(path + ".log", os.F_OK)
    entries = _entries(path)
    if not has_log and not entries:
        return False
    paths = [(LOG_NAME, path + ".log")] * has_log + [(entry.name, entry.path) for entry in entries]
    if len(paths) <= _SMALL_FILES and bundle.add(attempt, paths):
        return True
    wire.send(["folder", attempt], flush=False)
    if has_log:
        _send_file(wire, path + ".log", f"{attempt}/{LOG_NAME}")
    _send_entries(wire, entries, attempt)
    return True


def _entries(path: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(path))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except PermissionError:
        os.chmod(path, 0o700)
        return list(os.scandir(path))


def _send_entries(wire: Wire, entries: list[os.DirEntry[str]], prefix: str) -> None:
    for entry in entries:
        name = f"{prefix}/{entry.name}"
        if entry.is_symlink():
            wire.send(["link", name, os.readlink(entry.path)], flush=False)
        elif entry.is_dir():
            wire.send(["folder", name], flush=False)
            _send_entries(wire, _entries(entry.path), name)
        elif entry.is_file():
            _send_file(wire, entry.path, name)


def _send_file(wire: Wire, path: str, name: str) -> bool:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except FileNotFoundError:  # a running cell has renamed it
        return False
    except PermissionError:
        os.chmod(path, 0o600)
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        info = os.fstat(fd)
        if not stat.S_ISREG(info.st_mode):
            return False
        wire.send(["file", name, info.st_mode & 0o777], flush=False)
        left = info.st_size
        while left > 0 and (chunk := os.read(fd, min(CHUNK, left))):
            wire.send_bytes(chunk, flush=False)
            left -= len(chunk)
        wire.send_bytes(b"", flush=False)
    finally:
        os.close(fd)
    return True


def changed_outputs(run_folder: str, known: dict[str, str]) -> list[tuple[str, str, str]]:
    """Copy, path and signature of each output that is not as `known` has it under "copy/path"."""
    return [
        (copy, path, current)
        for copy in finished_copies(run_folder)
        for path in outputs_of(copy)
        if (current := signature(f"{copy}/{path}"))
        and known.get(f"{os.path.basename(copy)}/{path}") != current
    ]


def send_outputs(wire: Wire, run_folder: str, known: dict[str, str]) -> None:
    for copy, path, current in changed_outputs(run_folder, known):
        if _send_file(wire, f"{copy}/{path}", "output"):
            wire.send(["output", os.path.basename(copy), path, current], flush=False)
        known[f"{os.path.basename(copy)}/{path}"] = current
