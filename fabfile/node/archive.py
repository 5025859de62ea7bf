"""Unpacks the gzipped tar streams that cluster/archive.py makes of the project."""

from __future__ import annotations

import os
import tarfile
import zlib
from collections.abc import Iterator

from .files import remove_file
from .wire import CHUNK, RefusedError, write_all


class _Inflater:
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._gzip = zlib.decompressobj(wbits=31)
        self._data = b""
        self._at = 0

    def read(self, count: int) -> bytes:
        while len(self._data) - self._at < count:
            packed = self._gzip.unconsumed_tail or next(self._chunks, b"")
            more = self._gzip.decompress(packed, CHUNK)
            if not packed and not more:
                raise RefusedError("the project's archive ended early")
            self._data, self._at = self._data[self._at :] + more, 0
        self._at += count
        return self._data[self._at - count : self._at]


def unpack_stream(chunks: Iterator[bytes], folder: str) -> None:
    """Reads headers itself, since TarFile's streaming mode takes several times as long over small files."""
    stream = _Inflater(chunks)
    long_texts: dict[bytes, str] = {}
    while (block := stream.read(tarfile.BLOCKSIZE))[0]:
        member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
        if member.type in (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK):
            long_texts[member.type] = stream.read(member.size).rstrip(b"\0").decode(errors="surrogateescape")
        else:
            path = os.path.join(folder, long_texts.pop(tarfile.GNUTYPE_LONGNAME, member.name))
            if member.isdir():
                os.makedirs(path, member.mode | 0o700, exist_ok=True)
            elif member.issym():
                os.symlink(long_texts.pop(tarfile.GNUTYPE_LONGLINK, member.linkname), path)
            else:
                _write_file(path, member, stream)
        stream.read(-member.size % tarfile.BLOCKSIZE)
    for _ in chunks:
        pass


def _write_file(path: str, member: tarfile.TarInfo, stream: _Inflater) -> None:
    # An existing file is replaced, not rewritten, so that a program which has it open is not disturbed.
    draft, flags = path, os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        fd = os.open(draft, flags, 0o600)
    except FileExistsError:
        draft = os.path.join(os.path.dirname(path), ".fabfleet-incoming")
        remove_file(draft)
        fd = os.open(draft, flags, 0o600)
    try:
        for done in range(0, member.size, CHUNK):
            write_all(fd, stream.read(min(CHUNK, member.size - done)))
        os.fchmod(fd, member.mode)
        os.utime(fd, (member.mtime, member.mtime))
    except BaseException:
        remove_file(draft)
        raise
    finally:
        os.close(fd)
    if draft != path:
        os.replace(draft, path)
