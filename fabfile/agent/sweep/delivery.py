"""Sends finished attempts and output files to the controller. sweep/receiver.py is the other end."""

from __future__ import annotations

import json
import os
import stat
import zlib

from ...common.files import whole_lines
from ...common.wire import CHUNK, Wire
from ...protocol.sweep.delivery import LOG_NAME, BundleListing, DeliveryFrame, KnownOutputs
from ...protocol.sweep.journal import AttemptRecord, Cursor
from ..deploy.mirror import signature
from ..deploy.snapshot import finished_copies, outputs_of
from .journal import attempt_path

_BATCH = 500
_SMALL_FILES, _SMALL_BYTES = 16, 2**14


def _send(wire: Wire, frame: DeliveryFrame, *, flush: bool = False) -> None:
    wire.send(frame, flush=flush)


def cursor_at(fd: int, offset: int) -> Cursor:
    """A place in a journal, with a checksum that tells if a power cut has rewritten what came before."""
    return [offset, zlib.crc32(os.pread(fd, min(offset, 256), max(0, offset - 256)))]


def checked_offset(fd: int, cursor: Cursor | None) -> int:
    return cursor[0] if cursor and cursor_at(fd, cursor[0]) == cursor else 0


class _Bundle:
    """Small attempts travel together, since a frame for each file would cost more than the file."""

    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._listing: BundleListing = {}
        self.data = bytearray()

    def add(self, attempt: str, paths: list[tuple[str, str]]) -> bool:
        """Adds the files if all are plain, small and readable. `paths` pairs each name with its path."""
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
            _send(self._wire, ("bundle", self._listing))
            self._wire.send_bytes(bytes(self.data), flush=False)
            self._listing, self.data = {}, bytearray()


def send_attempts(wire: Wire, name: str | None, folder: str, fd: int, start: int, end: int) -> None:
    """Sends the attempts that ended between two offsets. No cursor is kept for a journal without a name."""
    records: list[AttemptRecord] = []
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
            _send(wire, ("attempts", name, records, cursor_at(fd, at)), flush=True)
            records, size = [], 0
    if at > start:
        bundle.send()
        _send(wire, ("attempts", name, records, cursor_at(fd, at)))


def _parse(line: bytes) -> AttemptRecord | None:
    try:
        record: AttemptRecord = json.loads(line)[1]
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
    _send(wire, ("folder", attempt))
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
            _send(wire, ("link", name, os.readlink(entry.path)))
        elif entry.is_dir():
            _send(wire, ("folder", name))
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
        _send(wire, ("file", name, info.st_mode & 0o777))
        left = info.st_size
        while left > 0 and (chunk := os.read(fd, min(CHUNK, left))):
            wire.send_bytes(chunk, flush=False)
            left -= len(chunk)
        wire.send_bytes(b"", flush=False)
    finally:
        os.close(fd)
    return True


def changed_outputs(run_folder: str, known: KnownOutputs) -> list[tuple[str, str, str]]:
    """Copy, path and signature of each output that is not as `known` has it under "copy/path"."""
    return [
        (copy, path, current)
        for copy in finished_copies(run_folder)
        for path in outputs_of(copy)
        if (current := signature(f"{copy}/{path}"))
        and known.get(f"{os.path.basename(copy)}/{path}") != current
    ]


def send_outputs(wire: Wire, run_folder: str, known: KnownOutputs) -> None:
    for copy, path, current in changed_outputs(run_folder, known):
        if _send_file(wire, f"{copy}/{path}", "output"):
            _send(wire, ("output", os.path.basename(copy), path, current))
        known[f"{os.path.basename(copy)}/{path}"] = current
