"""What a sweep keeps in its run folder, under state/.

plan.jsonl      the round's settings, then the cells in batches. A cell's number is its place here.
records.jsonl   append-only: each attempt as its node recorded it, and {"void": id} for a withdrawn failure
cursors.json    how far each journal has been collected; it may lag, since records are known by their ids
stopped         the round that was stopped
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ..common.files import append_whole, read_json, replace_file, safe_name, whole_lines, write_json
from ..protocol.sweep.journal import encode
from ..runs.folder import RunFolder, open_for
from ..runs.handle import Counts
from ..scheduling.cells import Needs
from .cells import Cell

_CELLS_A_LINE = 1000


class Verdict(NamedTuple):
    """The attempt that a cell's row shows."""

    status: str
    round: int
    id: str
    node: str
    wall: float
    offset: int


class Records:
    """Rows stay on disk, known by their offsets, so that large results take no memory."""

    def __init__(self, path: Path) -> None:
        writable = os.access(path.parent, os.W_OK)
        self._fd = open_for(self, path, os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY)
        self.end = 0
        self.verdicts: dict[int, Verdict] = {}
        self.attempts: Counter[int] = Counter()
        self.ids: set[str] = set()
        self.shown: dict[int, str] = {}
        """For a cell that has failed, the attempt whose files are under cells/."""
        for record, size in self._read():
            self._apply(record, size)

    def _read(self) -> Iterator[tuple[dict[str, Any], int]]:
        for line in whole_lines(self._fd, 0):
            try:
                yield json.loads(line), len(line) + 1
            except ValueError:  # what a power cut left
                yield {}, len(line) + 1

    def all_attempts(self) -> Iterator[dict[str, Any]]:
        return (record for record, _ in self._read() if "id" in record)

    def would_show(self, record: dict[str, Any]) -> bool:
        """The first good attempt is final. Until there is one, the last failure stands."""
        current = self.verdicts.get(record["cell"])
        if record["again"] or (current and current.status == "ok"):
            return False
        return current is None or record["status"] == "ok" or record["round"] >= current.round

    def append(self, records: list[dict[str, Any]]) -> None:
        lines = [encode(record).encode() + b"\n" for record in records]
        append_whole(self._fd, b"".join(lines), self.end)
        for record, line in zip(records, lines, strict=True):
            self._apply(record, len(line))

    def flush(self) -> None:
        os.fsync(self._fd)

    def _apply(self, record: dict[str, Any], size: int) -> None:
        if "void" in record:
            self.verdicts.pop(record["cell"], None)
        elif record:
            cell = record["cell"]
            self.ids.add(record["id"])
            self.attempts[cell] += 1
            if self.would_show(record):
                status, node, wall = (
                    sys.intern(record["status"]),
                    sys.intern(record["node"]),
                    record.get("wall_s", 0),
                )
                self.verdicts[cell] = Verdict(status, record["round"], record["id"], node, wall, self.end)
                if record["status"] != "ok":
                    self.shown[cell] = record["id"]
        self.end += size

    def at(self, offset: int) -> dict[str, Any]:
        line, whole, _ = os.pread(self._fd, 1024, offset).partition(b"\n")
        record: dict[str, Any] = json.loads((line if whole else next(whole_lines(self._fd, offset))).decode())
        return record


class Store:
    """Loads each part when it is first needed. Writers hold the run's lock and, among threads, `lock`."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.lock = threading.RLock()
        self._plan = run.state / "plan.jsonl"
        self.code_archive = run.state / "code.tar.gz"
        self.header: dict[str, Any] = {"round": 0, "engine": {"name": "ssh"}}
        with contextlib.suppress(FileNotFoundError), self._plan.open("rb") as file:
            self.header = json.loads(file.readline())

    @property
    def round(self) -> int:
        """Each `scatter` or `resume` begins one. It is 0 if the controller was killed before the first."""
        return int(self.header["round"])

    @functools.cached_property
    def cells(self) -> list[Cell]:
        if not self.round:
            return []
        needs = functools.cache(lambda slots, gpus, *tags: Needs(slots, gpus, tags))
        with self._plan.open("rb") as file:
            file.readline()
            return [
                Cell(config, index, params, occurrence, name, cost, needs(*size), retired)
                for line in file
                for config, index, params, occurrence, name, cost, retired, *size in json.loads(line)
            ]

    @functools.cached_property
    def records(self) -> Records:
        return Records(self.run.state / "records.jsonl")

    @functools.cached_property
    def cursors(self) -> dict[str, dict[str, list[int]]]:
        """By source (a node, or Slurm) and journal."""
        cursors: dict[str, dict[str, list[int]]] = read_json(str(self.run.state / "cursors.json"), {})
        return cursors

    def save_cursors(self) -> None:
        """After the records have reached the disk, so that a power cut makes us fetch again, not skip."""
        with self.lock:
            self.records.flush()
            write_json(str(self.run.state / "cursors.json"), self.cursors)

    def begin_round(self, header: dict[str, Any], cells: list[Cell]) -> None:
        def lines() -> Iterator[bytes]:
            yield encode(header).encode() + b"\n"
            for start in range(0, len(cells), _CELLS_A_LINE):
                rows = [
                    [
                        c.config,
                        c.index,
                        c.params,
                        c.occurrence,
                        c.name,
                        c.cost,
                        c.retired,
                        *c.needs[:2],
                        *c.needs.tags,
                    ]
                    for c in cells[start : start + _CELLS_A_LINE]
                ]
                yield encode(rows).encode() + b"\n"

        replace_file(str(self._plan), lines(), durable=True)
        self.header, self.cells = header, cells

    def is_open(self, number: int) -> bool:
        verdict = self.records.verdicts.get(number)
        is_settled = verdict is not None and (verdict.status == "ok" or verdict.round >= self.round)
        return not is_settled and not self.cells[number].retired

    def open_cells(self) -> list[int]:
        return [number for number in range(len(self.cells)) if self.is_open(number)]

    def withdraw_failure(self, number: int) -> bool:
        with self.lock:
            verdict = self.records.verdicts.get(number)
            if verdict and verdict.status != "ok":
                self.records.append([{"void": verdict.id, "cell": number}])
            return self.is_open(number)

    def counts(self, uncollected: Iterable[list[Any]] = (), running: int = 0) -> Counts:
        """`uncollected` are the cell, round and status of endings that nodes still hold."""
        with self.lock:
            verdicts = [(cell, v.round, v.status) for cell, v in self.records.verdicts.items()]
        endings = [ending for ending in (*verdicts, *uncollected) if not self.cells[ending[0]].retired]
        ok = {cell for cell, _, status in endings if status == "ok"}
        failed = {cell for cell, round, _ in endings if round >= self.round} - ok
        total = sum(not cell.retired for cell in self.cells)
        left = total - len(ok) - len(failed)
        return Counts(total, len(ok), len(failed), min(running, left), max(0, left - running))

    def ticket(self, number: int, *, first: bool = False) -> list[Any]:
        """A cell as a journal's `add` has it. With `first` it goes ahead of costlier ones."""
        cell = self.cells[number]
        config = self.header["configs"][cell.config]
        values = {name: cell.value(name) for name in self.header["recipes"][config]["names"]}
        return [number, self.round, 1e300 if first else cell.cost, *cell.needs[:2], config, values]

    def remote_folder(self, source: str) -> str:
        """Where a node keeps the run, below its workdir's .fabfleet/."""
        return f"runs/{self.run.id}/{safe_name(source)}"

    def cell_folder(self, number: int) -> Path:
        return self.run.path / "cells" / self.cells[number].name

    @property
    def is_stopped(self) -> bool:
        return bool(read_json(str(self.run.state / "stopped"), -1) >= self.round)

    def mark_stopped(self) -> None:
        """Needs no lock: it is how `stop` tells an attached controller. The nodes are told in any case."""
        with contextlib.suppress(OSError):
            write_json(str(self.run.state / "stopped"), self.round)
