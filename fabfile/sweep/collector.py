"""Receives what agent/sweep/delivery.py sends. Files are put in place first, and their records written after."""

import os
from collections.abc import Callable, Iterable
from typing import Any

from ..common.files import remove_tree, safe_name
from ..common.wire import write_all
from ..errors import NodeError
from .outputs import Outputs
from .store import Store

_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


class Collector:
    """One source's deliveries. Call it with each frame that is not a file's bytes."""

    def __init__(self, store: Store, outputs: Outputs, source: str, receive: Callable[[], Any]) -> None:
        self._store = store
        self._outputs = outputs
        self._source = source
        self._receive = receive
        self._root = str(store.run.path)
        self._stage = str(store.run.state / "incoming" / safe_name(source))
        self._folders: set[str] = set()
        self._bundled: dict[str, list[tuple[str, int, bytes]]] = {}
        self.settled: list[dict[str, Any]] = []
        """Records that have closed a cell. The caller takes them away."""

    def __call__(self, frame: list[Any]) -> None:
        kind = frame[0]
        if kind == "attempts":
            self._commit(*frame[1:])
        elif kind == "bundle":
            self._unbundle(frame[1], self._receive())
        elif kind == "output":
            copy, path, signature = frame[1:]
            if {"", ".", ".."} & set(path.split("/")):
                raise NodeError(f"it sent an output outside the project: {path}")
            with self._store.lock:
                self._outputs.take(f"{self._stage}/output", self._source, copy, path, signature)
        elif kind == "folder":
            os.makedirs(self._staged(frame[1]), exist_ok=True)
            self._folders.add(frame[1])
        elif kind == "link":
            os.symlink(frame[2], _unused(self._staged(frame[1])))
        else:
            _write(self._staged(frame[1]), frame[2], iter(self._receive, b""))

    def _unbundle(self, listing: dict[str, list[list[Any]]], data: bytes) -> None:
        at = 0
        for attempt, files in listing.items():
            self._bundled[attempt] = []
            for name, mode, size in files:
                if "/" in name or name in ("", ".", ".."):
                    raise NodeError(f"it sent a file outside a cell's folder: {name}")
                self._bundled[attempt].append((name, mode, data[at : at + size]))
                at += size

    def _staged(self, path: str) -> str:
        """Only inside folders that were made here, so that no name or link can lead elsewhere."""
        if not self._folders:
            remove_tree(self._stage)
            os.makedirs(self._stage)
            self._folders.add("")
        folder, _, name = path.rpartition("/")
        if folder not in self._folders or name in ("", ".", "..") or path.startswith("/"):
            raise NodeError(f"it sent a file outside a cell's folder: {path}")
        return f"{self._stage}/{path}"

    def _commit(self, journal: str | None, records: list[dict[str, Any]], cursor: list[int]) -> None:
        store = self._store
        with store.lock:
            batch: dict[int, dict[str, Any]] = {}
            for record in records:
                if record["id"] in store.records.ids:
                    continue
                if record["cell"] in batch:  # where its files go depends on the earlier attempt
                    self._record(batch)
                record.setdefault("node", self._source)
                self._place_files(record)
                batch[record["cell"]] = record
            self._record(batch)
            if journal is not None:
                store.cursors.setdefault(self._source, {})[journal] = cursor
        self._folders.clear()
        self._bundled.clear()

    def _record(self, batch: dict[int, dict[str, Any]]) -> None:
        was_open = [record for cell, record in batch.items() if self._store.is_open(cell)]
        self._store.records.append(list(batch.values()))
        self.settled += [record for record in was_open if not self._store.is_open(record["cell"])]
        batch.clear()

    def _place_files(self, record: dict[str, Any]) -> None:
        """The attempt that the row shows goes under cells/, and any other under attempts/."""
        records, root, name = self._store.records, self._root, self._store.cells[record["cell"]].name
        if records.would_show(record):
            target = f"{root}/cells/{name}"
            if (earlier := records.shown.get(record["cell"])) and os.path.exists(target):
                aside = f"{root}/attempts/{name}/{safe_name(earlier)}"
                # If it is there already, a controller died after moving it, and `target` is not that attempt's.
                remove_tree(target) if os.path.exists(aside) else _move(target, aside)
        else:
            target = f"{root}/attempts/{name}/{safe_name(record['id'])}"
        if record["id"] in self._bundled:
            _put(target, os.mkdir)
            for file, mode, data in self._bundled[record["id"]]:
                _write(f"{target}/{file}", mode, [data])
        elif record["files"]:
            _move(self._staged(record["id"]), target)


def _unused(path: str) -> str:
    """Names collide where a cell writes its own fabfleet.log, or where this disk ignores letter case."""
    while os.path.lexists(path):
        path += "~"
    return path


def _write(path: str, mode: int, chunks: Iterable[bytes]) -> None:
    mode = mode & 0o777 | 0o600
    try:
        fd = os.open(path, _NEW_FILE, mode)
    except FileExistsError:
        fd = os.open(_unused(path), _NEW_FILE, mode)
    try:
        for chunk in chunks:
            write_all(fd, chunk)
    finally:
        os.close(fd)


def _move(folder: str, target: str) -> None:
    _put(target, lambda path: os.rename(folder, path))


def _put(target: str, make: Callable[[str], None]) -> None:
    try:
        make(target)
    except OSError:
        remove_tree(target)  # put there by a controller that died before it wrote the record
        os.makedirs(os.path.dirname(target), exist_ok=True)
        make(target)
