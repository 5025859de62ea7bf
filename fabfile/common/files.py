"""File operations that survive a kill at any instant. The controller uses them too."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import json
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from . import nfs
from .errors import RefusedError
from .wire import CHUNK, write_all

_TRIES = 5
_FICLONE = 0x40049409
_WORTH_CLONING = 2**16


def flush(fd: int) -> None:
    """Returns once the content of a file, or the names in a folder, would survive a power cut."""
    # On macOS fsync leaves the data in the drive's cache. Some of its file systems refuse the full flush.
    if full_flush := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, full_flush)
            return
    os.fsync(fd)


def replace_file(path: str, chunks: Iterable[bytes], *, durable: bool = False) -> None:
    """Writes a file in one step: `path` holds all of the new content, or still all of the old."""
    draft = f"{path}.{os.urandom(4).hex()}.tmp"
    try:
        with open(draft, "wb") as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                flush(file.fileno())
        os.replace(draft, path)
    except BaseException as error:
        remove_file(draft)
        if isinstance(error, OSError):
            error.filename = path
        raise


def write_json(path: str, data: Any, *, durable: bool = False) -> None:
    replace_file(path, [json.dumps(data).encode()], durable=durable)


def read_json(path: str, default: Any = None) -> Any:
    """The file's content, or `default` if it is missing or torn."""
    tries_left = _TRIES
    while True:
        try:
            with open(path, "rb") as file:
                return json.load(file)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return default
        except OSError as error:  # On NFS, another machine may replace the file while we read it.
            if error.errno != errno.ESTALE or not (tries_left := tries_left - 1):
                raise


def clone_file(source: str, target: str) -> None:
    """Copies a file with its mode and times, sharing its blocks where possible. `target` must not exist."""
    import shutil

    if os.path.getsize(source) < _WORTH_CLONING or not _clone(source, target):
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def _clone(source: str, target: str) -> bool:
    if sys.platform == "darwin":
        import ctypes

        return not ctypes.CDLL(None).clonefile(os.fsencode(source), os.fsencode(target), 0)
    with open(source, "rb") as original, open(target, "wb") as copy:
        try:
            fcntl.ioctl(copy, _FICLONE, original.fileno())
        except OSError:
            return False
    return True


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_tree(path: str) -> None:
    """Removes a folder, even one that a cell left locked, or nested too deeply for a path or Python's stack.

    NFS keeps a removed file, and so its folder, for as long as it is open. What is left then is moved out of the way,
    and a later removal nearby takes it along.
    """
    import shutil

    above, state, _ = path.rpartition("/.fabfleet/")
    # The second place serves where there is no .fabfleet above, or where that is on another disk.
    places = [os.path.join(each, nfs.REMOVED) for each in (above + state, os.path.dirname(path)) if each]
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
        for place in filter(os.path.isdir, places):
            shutil.rmtree(place, ignore_errors=True)
    if not os.path.lexists(path):
        return
    try:
        _unlock_and_flatten(path)
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE):
            raise
        for place in places * _TRIES:  # Another process may remove either folder meanwhile.
            with contextlib.suppress(OSError):
                os.makedirs(place, 0o700, exist_ok=True)
                os.rename(path, os.path.join(place, os.urandom(8).hex()))
            if not os.path.lexists(path):
                return
        raise


def _unlock_and_flatten(path: str) -> None:
    waiting = [] if os.path.islink(path) else [(path, 0)]
    while waiting:
        folder, depth = waiting.pop()
        with contextlib.suppress(OSError):
            os.chmod(folder, 0o700)
        if depth > 50 or len(os.fsencode(folder)) > len(os.fsencode(path)) + 300:
            os.rename(folder, nearer := os.path.join(path, os.urandom(8).hex()))
            folder, depth = nearer, 1
        waiting += [
            (each.path, depth + 1) for each in os.scandir(folder) if each.is_dir(follow_symlinks=False)
        ]


def list_folder(path: str) -> list[str]:
    """The names in a folder, without NFS's leftovers. A missing folder has none."""
    try:
        return [name for name in os.listdir(path) if not nfs.is_leftover(name)]
    except (FileNotFoundError, NotADirectoryError):
        return []


def read_chunks(path: str, start: int = 0) -> Iterator[bytes]:
    fd = os.open(path, os.O_RDONLY)
    try:
        while chunk := os.pread(fd, CHUNK, start):
            start += len(chunk)
            yield chunk
    finally:
        os.close(fd)


def read_tail(path: str, size: int) -> bytes:
    try:
        return b"".join(read_chunks(path, max(0, os.path.getsize(path) - size)))[-size:]
    except FileNotFoundError:
        return b""


def append_whole(fd: int, lines: bytes, end: int) -> None:
    """Appends after the last whole line, which ends at `end`. On a full disk, appends nothing."""
    try:
        if os.lseek(fd, 0, os.SEEK_END) != end:
            os.ftruncate(fd, end)
            os.lseek(fd, end, os.SEEK_SET)
        write_all(fd, lines)
    except OSError:
        os.ftruncate(fd, end)
        raise


def whole_lines(fd: int, start: int) -> Iterator[bytes]:
    """The lines from `start` on, without their line ends, and without a torn last one."""
    pieces: list[bytes] = []
    while chunk := os.pread(fd, CHUNK, start):
        start += len(chunk)
        pieces.append(chunk)
        if b"\n" in chunk:
            *lines, rest = b"".join(pieces).split(b"\n")
            pieces = [rest]
            yield from lines


def private_folder(path: str) -> str:
    """Makes a folder in a place that others can write to, and checks that nobody got there first."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o700)
    info = os.lstat(path)
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise RefusedError(f"{path} is not a folder that only you can use. Remove it, or set FABFLEET_TMP.")
    return path


def make_private(path: str) -> bool:
    """Takes all rights from other accounts, if the disk and the path's owner allow. Says whether it exists."""
    try:
        mode = os.stat(path).st_mode
    except OSError:
        return False
    if mode & 0o077:
        with contextlib.suppress(OSError):
            os.chmod(path, stat.S_IMODE(mode) & ~0o077)
    return True


def safe_name(text: str) -> str:
    """Escapes `text` into a single file name."""
    if text.replace("-", "").isalnum():  # as the id of each attempt is
        return text
    return "".join(char if char.isalnum() or char in "._-" else f"%{ord(char):02x}" for char in text)


def free_bytes(path: str) -> int:
    while not os.path.exists(path):
        path = os.path.dirname(path)
    disk = os.statvfs(path)
    return 0 if disk.f_files and not disk.f_favail else disk.f_bavail * disk.f_frsize


def folder_identity(path: str) -> list[int]:
    info = nfs.fresh_stat(path)
    return [info.st_ino, info.st_ctime_ns]


def refuse_name_clashes(paths: Iterable[str], folder: str, whose: str) -> None:
    """Refuses paths that are one and the same on a disk that ignores case, as a Mac's does.

    `paths` include their folders. Two names that are alike are tried out in `folder`, which must exist.
    """
    seen: dict[str, str] = {}
    for path in paths:
        first = seen.setdefault(_folded(path), path)
        if first != path and _are_one(os.path.basename(first), os.path.basename(path), folder):
            raise RefusedError(
                f"{first} and {path} would overwrite each other, because the disk of {whose} "
                "does not tell such names apart. Rename one of them, or leave it out."
            )


def _folded(path: str) -> str:
    if path.isascii():
        return path.lower()
    import unicodedata

    return unicodedata.normalize("NFD", path.casefold())


def _are_one(first: str, second: str, folder: str) -> bool:
    if first == second:  # it is their folders that differ
        return False
    trial = os.path.join(folder, f".fabfleet-{os.urandom(4).hex()}")
    os.makedirs(os.path.join(trial, first))
    try:
        return os.path.exists(os.path.join(trial, second))
    finally:
        remove_tree(trial)
