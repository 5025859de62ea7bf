"""Walks, searches, measures and removes folder trees."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import itertools
import os
import stat
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from .files import flush
from .nfs import is_leftover
from .wire import CHUNK

# ---- Walking what a cell has left, which may be locked, very deep, or a link to anywhere

MOST_LEVELS = 200
_MANY_FILES = 100

Kind = Literal["file", "folder", "link", "special"]
_Patterns = frozenset[tuple[str, ...]]
"""What is left of each glob below some folder. An empty one means that all of the folder matches."""
_EVERYTHING: _Patterns = frozenset([()])


class Found(NamedTuple):
    name: str
    """Its path below the top."""
    kind: Kind
    matches: bool = True
    trouble: str | None = None
    """Why a folder cannot be listed."""


def kind_of(mode: int) -> Kind:
    if stat.S_ISREG(mode):
        return "file"
    return "folder" if stat.S_ISDIR(mode) else "link" if stat.S_ISLNK(mode) else "special"


def is_folder(path: str) -> bool:
    """Whether `path` is a folder, and not a link to one."""
    return os.path.isdir(path) and not os.path.islink(path)


def walk(top: str, globs: Iterable[str] | None = None, *, prune: bool = False) -> Iterator[Found]:
    """Yields all below `top`, each folder before its contents. It follows no link, and unlocks our folders.

    A glob that matches a folder matches all that is in it. With `prune`, folders that can hold no match are
    left out. `top` itself is found, under an empty name, only if it cannot be listed.
    """
    start = _EVERYTHING if globs is None else _widened(tuple(glob.split("/")) for glob in globs)
    waiting = [("", start)]
    while waiting:
        folder, patterns = waiting.pop()
        try:
            if folder.count("/") >= MOST_LEVELS:
                raise OSError(0, f"it is over {MOST_LEVELS} folders deep")
            entries = _entries(f"{top}/{folder}")
        except FileNotFoundError:  # a running cell has renamed it
            continue
        except OSError as error:
            yield Found(folder, "folder", () in patterns, error.strerror)
            continue
        if folder:
            yield Found(folder, "folder", () in patterns)
        for name, kind in entries:
            path, below = f"{folder}/{name}" if folder else name, _below(patterns, name)
            if kind != "folder":
                yield Found(path, kind, () in below)
            elif below or not prune:
                waiting.append((path, below))


def matches(globs: Iterable[str], path: str) -> bool:
    """Whether `walk` would find that this path matches."""
    patterns = _widened(tuple(glob.split("/")) for glob in globs)
    for name in path.split("/"):
        patterns = _below(patterns, name)
    return () in patterns


def _entries(folder: str) -> list[tuple[str, Kind]]:
    mode = os.stat(folder).st_mode
    if mode & 0o500 != 0o500:
        with contextlib.suppress(OSError):
            os.chmod(folder, stat.S_IMODE(mode) | 0o700)
    return [(entry.name, _entry_kind(entry)) for entry in os.scandir(folder) if not is_leftover(entry.name)]


def _entry_kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "folder" if entry.is_dir() else "special"


def _widened(patterns: Iterable[tuple[str, ...]]) -> _Patterns:
    """Adds each pattern without its leading `**`, which also stands for no folder at all."""
    found = set()
    for parts in patterns:
        found.add(parts)
        while parts[:1] == ("**",):
            parts = parts[1:]
            found.add(parts)
    return frozenset(found)


def _below(patterns: _Patterns, name: str) -> _Patterns:
    if () in patterns:
        return _EVERYTHING
    return _widened(
        parts if parts[0] == "**" else parts[1:]
        for parts in patterns
        if fnmatchcase(name, parts[0]) and (name[0] != "." or parts[0][0] == ".")
    )


def open_unlocked(path: str, flags: int = os.O_NOFOLLOW) -> int:
    """Opens a file to read it, even if its owner has locked it. It does not wait for a named pipe."""
    flags |= os.O_RDONLY | os.O_NONBLOCK
    try:
        return os.open(path, flags)
    except PermissionError:
        with contextlib.suppress(OSError):
            if stat.S_ISREG(mode := os.lstat(path).st_mode):
                os.chmod(path, stat.S_IMODE(mode) | 0o400)
        return os.open(path, flags)


def flush_files(paths: Iterable[str], *, skip_errors: bool = False) -> None:
    """Flushes files and folders on one disk. A Mac empties the drive's cache only once, as that is slow."""
    skipping = contextlib.suppress(*[OSError] * skip_errors)
    with contextlib.ExitStack() as last_open:
        last = None
        for path in paths:
            with skipping:
                fd = open_unlocked(path)
                last_open.close()
                last_open.callback(os.close, last := fd)
                os.fsync(fd)
        if last is not None and hasattr(fcntl, "F_FULLFSYNC"):
            with skipping:
                flush(last)


def flush_disk(folder: str) -> None:
    """Flushes all files on the folder's disk, which is quicker than flushing thousands one by one."""
    fd = os.open(folder, os.O_RDONLY)
    try:
        try:
            import ctypes

            ctypes.CDLL(None).syncfs(fd)
        except (ImportError, AttributeError, OSError):  # only Linux can flush a single disk
            os.sync()
        with contextlib.suppress(OSError):
            flush(fd)
    finally:
        os.close(fd)


def flush_tree(folder: str) -> None:
    """Flushes the files in a folder. If they are few, it does not wait for what others have written to the disk."""
    files = (f"{folder}/{found.name}" for found in walk(folder) if found.kind == "file")
    if len(first := list(itertools.islice(files, _MANY_FILES))) < _MANY_FILES:
        flush_files(first, skip_errors=True)
    else:
        flush_disk(folder)


def predates_boot(path: str) -> bool:
    """Whether the file was last written before this machine started, so that a power cut may have come between."""
    uptime = time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))
    try:
        return os.stat(path).st_mtime < time.time() - uptime
    except OSError:
        return False


def plain_size(path: str) -> int | None:
    """A regular file's size, or None for anything else."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return info.st_size if stat.S_ISREG(info.st_mode) else None


def size_of_files(folder: str) -> int:
    """The total size of the regular files in a folder."""
    return (
        sum(plain_size(f"{folder}/{found.name}") or 0 for found in walk(folder)) if is_folder(folder) else 0
    )


def read_plain(path: str, start: int = 0) -> Iterator[bytes]:
    """A regular file's contents. A link, a folder, or a file that cannot be opened has none."""
    try:
        fd = open_unlocked(path)
    except OSError:
        return
    try:
        while stat.S_ISREG(os.fstat(fd).st_mode) and (chunk := os.pread(fd, CHUNK, start)):
            start += len(chunk)
            yield chunk
    finally:
        os.close(fd)


def shown_name(name: str) -> str:
    """A path as text that is short and safe to print."""
    text = repr(name)[1:-1]
    return text if len(text) <= 80 else f"{text[:40]}…{text[-39:]}"


# ---- Globs whose `**` follows links, as the library's does, but never goes round in circles.


def expand(folder: str, pattern: str) -> list[str]:
    """The paths that match. Each begins with `folder`, which is taken literally, and is empty or ends in a slash."""
    parts = pattern.split("/")
    if "**" not in parts:
        return glob.glob(glob.escape(folder) + pattern)
    at = parts.index("**")
    head, rest = "".join(f"{part}/" for part in parts[:at]), parts[at + 1 :]
    found = []
    for top in sorted(glob.glob(glob.escape(folder) + head)) if head else [folder]:
        found += [top] if top and not rest else []
        for each in _folders_from(top):
            found += expand(each, "/".join(rest) if rest else "*")
    return list(dict.fromkeys(found))


def fixed_part(output: str) -> str:
    """The path up to its first glob: `plots` for `plots/*.png`."""
    parts = itertools.takewhile(lambda part: not any(char in part for char in "*?["), output.split("/"))
    return "/".join(parts)


def leads_back(path: str) -> bool:
    """Whether it is a link to a folder that holds it."""
    if not os.path.islink(path):
        return False
    target, place = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
    return os.path.join(place, "").startswith(os.path.join(target, ""))


def _folders_from(top: str) -> Iterator[str]:
    """Yields `top` and its visible folders. Links are followed once, by name, so all machines agree."""
    waiting, followed = [top], set()
    while waiting:
        yield (folder := waiting.pop())
        try:
            with os.scandir(folder or ".") as listing:
                entries = [(each.name, each.is_symlink()) for each in listing if _is_visible_folder(each)]
        except OSError:
            continue
        for name, is_link in sorted(entries, reverse=True):
            if is_link:
                link = os.path.realpath(folder), name
                if link in followed or leads_back(folder + name):
                    continue
                followed.add(link)
            waiting.append(f"{folder}{name}/")


def _is_visible_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.name[0] != "." and entry.is_dir()
    except OSError:  # a link that leads only to itself
        return False


def freeable_bytes(folder: str) -> int:
    """The bytes that removing `folder` would free. A file with a hard link outside it frees nothing."""
    total = 0
    links_seen: Counter[int] = Counter()
    waiting = [folder]  # os.walk would overflow Python's stack in a very deep tree
    while waiting:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(waiting.pop())):
                with contextlib.suppress(OSError):
                    info = entry.stat(follow_symlinks=False)
                    links_seen[info.st_ino] += 1
                    if stat.S_ISDIR(info.st_mode):
                        waiting.append(entry.path)
                    if stat.S_ISDIR(info.st_mode) or links_seen[info.st_ino] == info.st_nlink:
                        total += info.st_blocks * 512
    return total
