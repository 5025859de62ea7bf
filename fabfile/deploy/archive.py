"""Packs project files as a gzipped tar stream."""

import os
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Iterable, Iterator

from ..common.wire import CHUNK, write_all
from ..errors import FleetError
from .tree import Tree


def pack(tree: Tree, paths: Iterable[str]) -> Iterator[bytes]:
    gzip = zlib.compressobj(1, wbits=31)
    for path in paths:
        for piece in _member(tree, path):
            if packed := gzip.compress(piece):
                yield packed
    yield gzip.compress(bytes(2 * tarfile.BLOCKSIZE)) + gzip.flush()


class SharedArchive:
    """Packed once, as far as its fastest reader has got. Any number of threads may read it."""

    def __init__(self, tree: Tree, paths: Iterable[str]) -> None:
        self._pieces = pack(tree, paths)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._size = 0
        self._failure: Exception | None = None
        self._packing = threading.Lock()

    def __iter__(self) -> Iterator[bytes]:
        start = 0
        while count := min(CHUNK, self._pack_up_to(start + CHUNK) - start):
            yield os.pread(self._file.fileno(), count, start)
            start += count

    def _pack_up_to(self, size: int) -> int:
        if self._size < size:
            with self._packing:
                if self._failure:
                    raise self._failure
                try:
                    while self._size < size and (piece := next(self._pieces, b"")):
                        write_all(self._file.fileno(), piece)
                        self._size += len(piece)
                except Exception as error:
                    self._failure = error
                    raise
        return self._size


def _member(tree: Tree, path: str) -> Iterator[bytes]:
    kind, _, detail = tree.entries[path].partition(" ")
    member = tarfile.TarInfo(path)
    if kind == "d":
        member.type, member.mode = tarfile.DIRTYPE, int(detail)
    elif kind == "l":
        member.type, member.linkname = tarfile.SYMTYPE, detail
    if kind != "f":
        yield member.tobuf(tarfile.GNU_FORMAT, "utf-8")
        return
    try:
        fd = os.open(f"{tree.root}/{path}", os.O_RDONLY)
    except FileNotFoundError:  # an editor's swap file, say
        return
    try:
        info = os.fstat(fd)
        member.size, member.mode, member.mtime = info.st_size, info.st_mode & 0o777, int(info.st_mtime)
        yield member.tobuf(tarfile.GNU_FORMAT, "utf-8")
        left = member.size
        while left:
            chunk = os.read(fd, min(CHUNK, left))
            if not chunk:
                raise FleetError(f"{path} shrank while it was being sent. Try again.")
            left -= len(chunk)
            yield chunk
        yield bytes(-member.size % tarfile.BLOCKSIZE)
    finally:
        os.close(fd)
