"""Packs project files as a gzipped tar stream."""

import os
import tarfile
import zlib
from collections.abc import Iterable, Iterator

from ..errors import FleetError
from ..node.wire import CHUNK
from .tree import Tree


def pack(tree: Tree, paths: Iterable[str]) -> Iterator[bytes]:
    gzip = zlib.compressobj(1, wbits=31)
    for path in paths:
        for piece in _member(tree, path):
            if packed := gzip.compress(piece):
                yield packed
    yield gzip.compress(bytes(2 * tarfile.BLOCKSIZE)) + gzip.flush()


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
