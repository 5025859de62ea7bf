"""Packs project files as a gzipped tar stream."""

import gzip
import os
import tarfile
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator

from ..common.wire import CHUNK, write_all
from ..debug import start_thread
from ..errors import FleetError
from .tree import Tree


def pack(tree: Tree, paths: Iterable[str]) -> Iterator[bytes]:
    return iter(SharedArchive(tree, paths))


class SharedArchive:
    """A thread packs it once, into a temporary file. Any number of threads may read it meanwhile."""

    def __init__(self, tree: Tree, paths: Iterable[str]) -> None:
        self._spool = spool = _Spool()
        weakref.finalize(self, spool.abandon)
        start_thread(lambda: spool.fill(tree, paths))

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        while chunk := self._spool.read(start):
            yield chunk
            start += len(chunk)


class _Spool:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        self._pending = bytearray()
        self._is_whole = False
        self._failure: Exception | None = None
        self._changed = threading.Condition()

    def fill(self, tree: Tree, paths: Iterable[str]) -> None:
        try:
            with (
                gzip.GzipFile(fileobj=self, mode="wb", compresslevel=1) as packed,
                tarfile.TarFile(
                    fileobj=packed, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8", copybufsize=CHUNK
                ) as archive,
            ):
                for path in paths:
                    _add(archive, tree, path)
            self.flush()
        except Exception as error:
            self._failure = error
        with self._changed:
            self._is_whole = True
            self._changed.notify_all()

    def write(self, data: bytes) -> None:
        self._pending += data
        if len(self._pending) >= CHUNK:
            self.flush()

    def flush(self) -> None:
        with self._changed:
            write_all(self._file.fileno(), bytes(self._pending))
            self._size += len(self._pending)
            self._pending.clear()
            self._changed.notify_all()

    def read(self, start: int) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._size > start or self._is_whole)
            if self._failure:
                raise self._failure
            count = min(CHUNK, self._size - start)
        return os.pread(self._file.fileno(), count, start)

    def abandon(self) -> None:
        """Nobody can read it any more. Packing ends at its next write."""
        with self._changed:
            self._file.close()


def _add(archive: tarfile.TarFile, tree: Tree, path: str) -> None:
    kind, _, detail = tree.entries[path].partition(" ")
    member = tarfile.TarInfo(path)
    if kind == "d":
        member.type, member.mode = tarfile.DIRTYPE, int(detail)
    elif kind == "l":
        member.type, member.linkname = tarfile.SYMTYPE, detail
    if kind != "f":
        return archive.addfile(member)
    try:
        with open(f"{tree.root}/{path}", "rb", buffering=0) as file:
            info = os.fstat(file.fileno())
            member.size, member.mode, member.mtime = info.st_size, info.st_mode & 0o777, int(info.st_mtime)
            archive.addfile(member, file)
    except FileNotFoundError:  # an editor's swap file, say
        pass
    except OSError as error:
        if error.errno:
            raise
        raise FleetError(f"{path} shrank while it was being sent. Try again.") from None
