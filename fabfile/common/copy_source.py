"""The sending half of `put` and `get`. It runs on the controller for one, and on the node for the other.

The target says what it has of each file, as a length and a hash. The source goes on from there only if its own file
begins with those very bytes, so two versions of a file are never joined.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat
from collections.abc import Iterator
from typing import Literal, TypedDict

from .errors import RefusedError
from .wire import CHUNK

TOP = "."
"""The path of the file or folder that is being copied. All other paths begin with `./`."""
OWN_PREFIX = ".fabfleet-copy-"
"""Begins the names of a copy's own files, which are not copied."""
EVENT, DATA = b"E", b"D"
"""The first byte of each frame. An event is a FileEvent in JSON, and data belongs to the file that began last."""


class Entry(TypedDict):
    kind: Literal["file", "folder", "link", "special"]
    mode: int
    size: int
    mtime_ns: int
    leads_to: str


class Listing(TypedDict):
    entries: dict[str, Entry]
    """By path, with each folder before its contents."""
    unreadable: dict[str, str]
    """The reasons, by path."""


class Present(TypedDict):
    """What the target has of a file: the part that an earlier copy left, or a whole file of the same size."""

    size: int
    sha256: str
    is_part: bool


class FileEvent(TypedDict):
    kind: Literal["unchanged", "begin", "end", "failed"]
    path: str
    offset: int
    """How many bytes at the file's start the target has already."""
    reason: str
    sha256: str
    """At a file's end, the hash of all of it."""


def list_source(top: str) -> Listing:
    """Follows no link."""
    listing = Listing(entries={}, unreadable={})
    waiting = [TOP]
    while waiting:
        path = waiting.pop()
        try:
            listing["entries"][path] = entry = _describe(top + path[1:])
            if entry["kind"] == "folder":
                names = sorted(os.listdir(top + path[1:]), reverse=True)
                waiting += [f"{path}/{name}" for name in names if not name.startswith(OWN_PREFIX)]
        except OSError as error:
            if path == TOP:
                raise
            if not isinstance(error, FileNotFoundError):
                listing["unreadable"][path] = error.strerror or str(error)
    entry = listing["entries"][TOP]
    if entry["kind"] == "link":
        raise RefusedError(
            f"{top} is a link, and links are not followed. It leads to {os.path.realpath(top)}"
        )
    if entry["kind"] == "special":
        raise RefusedError(f"{top} is neither a file nor a folder")
    return listing


def _describe(path: str) -> Entry:
    info = os.lstat(path)
    entry = Entry(kind="special", mode=info.st_mode & 0o777, size=0, mtime_ns=info.st_mtime_ns, leads_to="")
    if stat.S_ISREG(info.st_mode):
        entry["kind"], entry["size"] = "file", info.st_size
    elif stat.S_ISDIR(info.st_mode):
        entry["kind"] = "folder"
    elif stat.S_ISLNK(info.st_mode):
        entry["kind"], entry["leads_to"] = "link", os.readlink(path)
    return entry


def send_files(top: str, files: list[str], present: dict[str, Present]) -> Iterator[bytes]:
    """The frames for these files. One that cannot be read, or changes meanwhile, does not stop the others."""
    for path in files:
        try:
            fd = open_plain(top + path[1:], os.O_RDONLY)
            try:
                yield from _send_file(fd, path, present.get(path))
            finally:
                os.close(fd)
        except OSError as error:
            yield event_frame("failed", path, reason=error.strerror or str(error))


def _send_file(fd: int, path: str, present: Present | None) -> Iterator[bytes]:
    before, digest, offset = os.fstat(fd), hashlib.sha256(), 0
    size = before.st_size  # it may have changed since it was listed
    if present and (present["size"] == size or (present["is_part"] and present["size"] < size)):
        start = hash_of_start(fd, present["size"])
        if start.hexdigest() == present["sha256"]:
            digest, offset = start, present["size"]
            if not present["is_part"]:
                yield event_frame("unchanged", path, offset)
                return
    yield event_frame("begin", path, offset)
    while offset < size and (chunk := os.pread(fd, min(CHUNK, size - offset), offset)):
        digest.update(chunk)
        offset += len(chunk)
        yield DATA + chunk
    after = os.fstat(fd)
    was_touched = (after.st_ctime_ns, after.st_size) != (before.st_ctime_ns, size)
    # A log that has only grown still begins with what was sent.
    is_mixed = was_touched and hash_of_start(fd, size).digest() != digest.digest()
    if offset < size or is_mixed:
        yield event_frame("failed", path, reason="it changed while it was being copied")
    else:
        yield event_frame("end", path, sha256=digest.hexdigest())


def event_frame(
    kind: Literal["unchanged", "begin", "end", "failed"],
    path: str,
    offset: int = 0,
    reason: str = "",
    sha256: str = "",
) -> bytes:
    return (
        EVENT
        + json.dumps(FileEvent(kind=kind, path=path, offset=offset, reason=reason, sha256=sha256)).encode()
    )


def open_plain(path: str, flags: int) -> int:
    """Neither follows a link, nor waits for a named pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def hash_of_start(fd: int, size: int) -> hashlib._Hash:
    digest = hashlib.sha256()
    for offset in range(0, size, CHUNK):
        digest.update(os.pread(fd, min(CHUNK, size - offset), offset))
    return digest
