"""Unpacks the gzipped tar streams that deploy/archive.py makes of the project.

It reads the GNU headers itself, because every node pays for this step. For 2,000 Python files of 20 MB in all it takes
137 ms of CPU. `tarfile` takes 194 ms when it only reads the headers, and 230 ms with `extractall`. The faster of the
two made a first sync to six nodes a fifth slower.
"""

from __future__ import annotations

import itertools
import os
import zlib
from collections.abc import Iterator

from ...common.errors import RefusedError
from ...common.files import remove_file
from ...common.wire import CHUNK, write_all

_BLOCK = 512
_FOLDER, _LINK, _LONG_NAME, _LONG_TARGET = b"5", b"2", b"L", b"K"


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

    def begin_next(self) -> bool:
        """Skips the rest of this archive, and says whether another follows it."""
        while not self._gzip.eof:
            if not (packed := self._gzip.unconsumed_tail or next(self._chunks, b"")):
                return False
            self._gzip.decompress(packed)
        rest = self._gzip.unused_data or next(self._chunks, b"")
        self._chunks = itertools.chain([rest], self._chunks)
        self._gzip, self._data, self._at = zlib.decompressobj(wbits=31), b"", 0
        return bool(rest)


def _text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape")


def _number(field: bytes) -> int:
    """Octal digits or, from 8 GB and before 1970, binary."""
    if field[0] < 0x80:
        return int(field[:-1], 8)
    return int.from_bytes(field[1:], "big", signed=True)


def unpack_stream(chunks: Iterator[bytes], folder: str) -> list[str]:
    """Returns the paths that it held. It may hold several archives in a row."""
    stream = _Inflater(chunks)
    names = _unpack_one(stream, folder)
    while stream.begin_next():
        names += _unpack_one(stream, folder)
    return names


def _unpack_one(stream: _Inflater, folder: str) -> list[str]:
    names = []
    long_texts: dict[bytes, bytes] = {}
    while (header := stream.read(_BLOCK))[0]:
        kind, mode, size = header[156:157], _number(header[100:108]), _number(header[124:136])
        if kind in (_LONG_NAME, _LONG_TARGET):
            long_texts[kind] = stream.read(size)
        else:
            names.append(_text(long_texts.pop(_LONG_NAME, header[:100])).rstrip("/"))
            path = f"{folder}/{names[-1]}"
            if kind == _FOLDER:
                os.makedirs(path, mode | 0o700, exist_ok=True)
            elif kind == _LINK:
                remove_file(path)  # sync makes links before it unpacks
                os.symlink(_text(long_texts.pop(_LONG_TARGET, header[157:257])), path)
            else:
                _write_file(path, stream, size, mode, _number(header[136:148]))
        stream.read(-size % _BLOCK)
    return names


def _write_file(path: str, stream: _Inflater, size: int, mode: int, mtime: int) -> None:
    # An existing file is replaced, not rewritten, so that a program which has it open is not disturbed.
    draft, flags = path, os.O_WRONLY | os.O_CREAT | os.O_EXCL
    try:
        fd = os.open(draft, flags, 0o600)
    except FileExistsError:
        draft = os.path.join(os.path.dirname(path), ".fabfleet-incoming")
        remove_file(draft)
        fd = os.open(draft, flags, 0o600)
    try:
        for done in range(0, size, CHUNK):
            write_all(fd, stream.read(min(CHUNK, size - done)))
        os.fchmod(fd, mode)
        os.utime(fd, (mtime, mtime))
    except BaseException:
        remove_file(draft)
        raise
    finally:
        os.close(fd)
    if draft != path:
        os.replace(draft, path)
