"""The sending end of every copy of files: it lists them, and reads them as pieces. tree_copy.py is the other end.

The target may say what it has of each file, as a length and a hash. The source goes on from there only if its own file
begins with those very bytes, so two versions of a file are never joined.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, TypedDict

from .copy_frames import TOP, Piece
from .errors import RefusedError
from .inputs import new_hash
from .nfs import is_leftover
from .trees import Kind, kind_of
from .wire import CHUNK

if TYPE_CHECKING:
    from hashlib import _Hash

OWN_PREFIX = ".fabfleet-copy-"
"""Begins the names of a copy's own files, which are not copied."""


class FileEntry(TypedDict):
    kind: Kind
    mode: int
    size: int
    mtime_ns: int
    leads_to: str


class Listing(TypedDict):
    entries: dict[str, FileEntry]
    """By path, with each folder before its contents."""
    unreadable: dict[str, str]
    """Why each of these paths cannot be read."""


class Present(TypedDict):
    """What the target has of a file: the part that an earlier copy left, or a whole file of the same size."""

    size: int
    sha256: str
    is_part: bool


def list_source(top: str) -> Listing:
    """Lists a file, or a folder with all that is in it. No link is followed."""
    listing = Listing(entries={}, unreadable={})
    waiting = [TOP]
    while waiting:
        path = waiting.pop()
        try:
            listing["entries"][path] = entry = _describe(top + path[1:])
            if entry["kind"] == "folder":
                names = sorted(os.listdir(top + path[1:]), reverse=True)
                waiting += [
                    f"{path}/{name}"
                    for name in names
                    if not (name.startswith(OWN_PREFIX) or is_leftover(name))
                ]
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


def list_chosen(top: str, names: Iterable[str]) -> Listing:
    """Lists only these files and links below `top`, and the folders on the way to them."""
    folder = FileEntry(kind="folder", mode=0o777, size=0, mtime_ns=0, leads_to="")
    listing = Listing(entries={TOP: folder}, unreadable={})
    for name in names:
        try:
            entry = _describe(f"{top}/{name}")
            if entry["kind"] == "folder":  # a walk names a folder in place of its files only for this reason
                raise OSError(0, "it cannot be listed")
        except FileNotFoundError:
            continue
        except OSError as error:
            listing["unreadable"][f"./{name}"] = error.strerror or str(error)
            continue
        parts = [TOP, *name.split("/")]
        listing["entries"].update({"/".join(parts[:end]): folder for end in range(2, len(parts))})
        listing["entries"][f"./{name}"] = entry
    return listing


def list_whole(top: str) -> dict[str, FileEntry]:
    """Lists a folder that is of use only as a whole, such as a checkpoint. It refuses one with unreadable parts."""
    listing = list_source(top)
    for path, why in listing["unreadable"].items():
        raise RefusedError(f"{path[2:]} cannot be read: {why}")
    make_links_relative(listing, top)
    return {path: entry for path, entry in listing["entries"].items() if entry["kind"] != "special"}


def _describe(path: str) -> FileEntry:
    info = os.lstat(path)
    kind = kind_of(info.st_mode)
    size, leads_to = info.st_size if kind == "file" else 0, os.readlink(path) if kind == "link" else ""
    return FileEntry(
        kind=kind, mode=info.st_mode & 0o777, size=size, mtime_ns=info.st_mtime_ns, leads_to=leads_to
    )


def make_links_relative(listing: Listing, top: str) -> None:
    """Rewrites absolute links to other places in `top`, so that they also work in a copy with another path."""
    real_top = os.path.realpath(top)
    for path, entry in listing["entries"].items():
        if os.path.isabs(entry["leads_to"]):
            folder, name = os.path.split(entry["leads_to"])
            for start, target in (top, entry["leads_to"]), (real_top, f"{os.path.realpath(folder)}/{name}"):
                if f"{target}/".startswith(f"{start}/"):
                    entry["leads_to"] = os.path.relpath(target, os.path.dirname(start + path[1:]))
                    break


def may_lead_out(entry: FileEntry) -> bool:
    """Whether a link could leave the copy. Links that only lead downwards cannot, even one through another."""
    return entry["leads_to"][:1] == "/" or ".." in entry["leads_to"].split("/")


def files_among(entries: Mapping[str, FileEntry]) -> list[str]:
    return [path for path, entry in entries.items() if entry["kind"] == "file"]


def open_plain(path: str, flags: int = os.O_RDONLY) -> int:
    """Opens a file without following a link, and without waiting for a named pipe."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def read_files(top: str, files: Iterable[str], present: Mapping[str, Present]) -> Iterator[Piece]:
    """Yields what the target lacks of these files. One that fails, or changes meanwhile, does not stop the others."""
    for path in files:
        try:
            yield from read_file(top + path[1:], path, present.get(path), verify=True)
        except OSError as error:
            yield Piece("failed", path, note=error.strerror or str(error))


def read_found(
    full: str, path: str, kind: Kind, opener: Callable[[str], int] = open_plain
) -> Iterable[Piece]:
    """The pieces of a file, folder or link that a walk has found, for a target that has been given no listing."""
    if kind == "folder":
        return [Piece("folder", path, mode=os.lstat(full).st_mode & 0o777)]
    if kind == "link":
        return [Piece("link", path, note=os.readlink(full))]
    return read_file(full, path, opener=opener) if kind == "file" else ()


def read_file(
    full: str,
    path: str,
    present: Present | None = None,
    *,
    verify: bool = False,
    opener: Callable[[str], int] = open_plain,
) -> Generator[Piece, None, None]:
    """Yields the file at `full` as pieces named `path`, up to the size that it had at the start.

    With `verify` it is hashed, and OSError is raised if it is rewritten meanwhile. Otherwise it is taken as it is.
    """
    fd = opener(full)
    try:
        before, digest, offset = os.fstat(fd), new_hash() if verify else None, 0
        size, mode = before.st_size, before.st_mode & 0o777
        if not stat.S_ISREG(before.st_mode):
            raise OSError(
                errno.EISDIR if stat.S_ISDIR(before.st_mode) else 0, "it is not a regular file", full
            )
        if present and (present["size"] == size or (present["is_part"] and present["size"] < size)):
            start = hash_of_start(fd, present["size"])
            if start.hexdigest() == present["sha256"]:
                digest, offset = start, present["size"]
                if not present["is_part"]:
                    yield Piece("same", path, b"", size, mode, before.st_mtime_ns)
                    return
        while True:
            data = os.pread(fd, min(CHUNK, size - offset), offset) if offset < size else b""
            if digest:
                digest.update(data)
            if not data or offset + len(data) == size:
                break
            yield Piece("part", path, data, offset, mode)
            offset += len(data)
        after = os.fstat(fd) if size else before
        was_touched = (after.st_ctime_ns, after.st_size) != (before.st_ctime_ns, size)
        # A log that has only grown still begins with what was sent.
        if digest and (
            offset + len(data) < size or (was_touched and hash_of_start(fd, size).digest() != digest.digest())
        ):
            raise OSError(0, "it changed while it was being copied")
        yield Piece("file", path, data, offset, mode, after.st_mtime_ns, digest.hexdigest() if digest else "")
    finally:
        os.close(fd)


def hash_of_start(fd: int, size: int) -> _Hash:
    digest = new_hash()
    for offset in range(0, size, CHUNK):
        digest.update(os.pread(fd, min(CHUNK, size - offset), offset))
    return digest
