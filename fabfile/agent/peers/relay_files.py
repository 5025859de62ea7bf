"""Files that one thread receives while others pass them on. Each gets its name only once its hash is right."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import threading
from collections.abc import Iterator

from ...common.copy_source import DATA, FileEvent, Present, event_frame, hash_of_start, open_plain
from ...common.copy_target import part_of, set_mode_and_time
from ...common.files import remove_file
from ...common.wire import CHUNK, write_all
from ...protocol.peers.relay import Counts

_BEAT_SECONDS = 0.5


class WrongFramesError(Exception):
    """The source is at fault, and not this node."""


class _File:
    def __init__(self, full: str, mode: int, mtime_ns: int) -> None:
        self.full, self.mode, self.mtime_ns = full, mode, mtime_ns
        self.size = 0
        self.digest: hashlib._Hash | None = None
        """Of its part, while it has one."""
        self.earlier = 0
        """The size of the part that an earlier copy left, until that is continued or dropped."""
        self.restarts = 0
        self.sha256: str | None = None
        """Set once it is settled, and empty if it was given up."""


class RelayFiles:
    """One thread at a time may write, and any number may read `frames`."""

    def __init__(self, top: str, files: dict[str, tuple[int, int]], parts: list[str] | None) -> None:
        self._files = {path: _File(top + path[1:], *each) for path, each in files.items()}
        self._keeps_parts = parts is not None
        self._changed = threading.Condition()
        self._writing: tuple[_File, int] | None = None
        self.counts = Counts(files=0, received=0, relayed=0, resumed=0)
        self.settled: dict[str, bool] = {}
        self.differing: str | None = None
        for file in (self._files[path] for path in parts or ()):
            with open(open_plain(part_of(file.full), os.O_RDONLY), "rb") as part:
                file.size = file.earlier = os.fstat(part.fileno()).st_size
                file.digest = hash_of_start(part.fileno(), file.size)

    def parts(self) -> dict[str, Present]:
        return {
            path: Present(size=file.size, sha256=file.digest.hexdigest(), is_part=True)
            for path, file in self._files.items()
            if file.digest
        }

    def take(self, frame: bytes, hashes: dict[str, str] | None = None) -> None:
        """Frames from another node come with the controller's `hashes`. A file leaves those when it is settled."""
        if frame[:1] == DATA:
            return self._append(frame[1:], is_relayed=hashes is not None)
        event: FileEvent = json.loads(frame[1:])
        path = event["path"]
        if path not in (self._files if hashes is None else hashes):
            raise WrongFramesError(f"it sent {path}, which was not asked for")
        file = self._files[path]
        self._stop_writing()
        if event["kind"] == "begin":
            return self._begin(file, event["offset"])
        found = file.digest.hexdigest() if file.digest and event["kind"] == "end" else ""
        if found != event["sha256"]:
            self._drop_part(file)
            raise WrongFramesError(f"{os.path.basename(file.full)} arrived with the wrong hash")
        if hashes is not None and hashes.pop(path) != found and found:
            found, self.differing = "", os.path.basename(file.full)
        with self._changed:
            if found:
                os.replace(part_of(file.full), file.full)
                set_mode_and_time(file.full, file.mode, file.mtime_ns)
                self.counts["files"] += 1
            else:
                self._drop_part(file)
            file.sha256, file.digest, self.settled[path] = found, None, bool(found)
            self._changed.notify_all()

    def _begin(self, file: _File, offset: int) -> None:
        if not offset or offset != file.size:
            self._drop_part(file)
        self.counts["resumed"] += file.earlier
        file.digest, file.earlier = file.digest or hashlib.sha256(), 0
        self._writing = file, open_plain(part_of(file.full), os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def _append(self, data: bytes, is_relayed: bool) -> None:
        if not self._writing:
            raise WrongFramesError("it sent data that belongs to no file")
        file, fd = self._writing
        assert file.digest
        write_all(fd, data)
        with self._changed:
            file.size += len(data)
            self._changed.notify_all()
        file.digest.update(data)
        self.counts["received"] += len(data)
        self.counts["relayed"] += len(data) * is_relayed

    def _drop_part(self, file: _File) -> None:
        with self._changed:
            remove_file(part_of(file.full))
            file.restarts += bool(file.size)
            file.size, file.earlier, file.digest = 0, 0, None

    def _stop_writing(self) -> None:
        if self._writing:
            (_, fd), self._writing = self._writing, None
            os.close(fd)

    def frames(self, path: str, offset: int) -> Iterator[bytes]:
        """Follows a file as it grows, and begins again if it does. An empty frame says that there is nothing yet."""
        file = self._files.get(path)
        while file and file.sha256 != "":
            restarts = file.restarts
            yield event_frame("begin", path, offset)
            yield from self._follow(file, offset, restarts)
            if file.sha256 and file.restarts == restarts:
                yield event_frame("end", path, sha256=file.sha256)
                return
            offset = 0
        yield event_frame("failed", path)

    def _follow(self, file: _File, offset: int, restarts: int) -> Iterator[bytes]:
        def has_news() -> bool:
            return file.size > offset or file.sha256 is not None or file.restarts != restarts

        with contextlib.ExitStack() as cleanup:
            fd = None
            while True:
                if not has_news():
                    yield b""
                with self._changed:
                    if not self._changed.wait_for(has_news, _BEAT_SECONDS):
                        continue
                    if file.restarts != restarts or file.size <= offset:
                        return
                    if fd is None:
                        fd = open_plain(file.full if file.sha256 else part_of(file.full), os.O_RDONLY)
                        cleanup.callback(os.close, fd)
                    count = min(CHUNK, file.size - offset)
                if not (data := os.pread(fd, count, offset)):
                    raise OSError(f"{file.full} has shrunk")
                offset += len(data)
                yield DATA + data

    def close(self) -> None:
        self._stop_writing()
        for file in self._files.values():
            if file.digest and not self._keeps_parts:
                self._drop_part(file)
