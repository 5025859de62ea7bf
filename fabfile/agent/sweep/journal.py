"""A run's queue on one node. It is an append-only file of events, and its state is what they add up to.

    ["format", 1]
    ["round", {...}]            how to run this round's cells: commands, code folder, slots, environment
    ["add", cell, round, cost, slots, gpus, config, values]     a ticket
    ["hold", cells, until]      set aside while they are handed to another node; queued again at `until`
    ["release", cells]
    ["drop", cells]             removed unless they have started
    ["cancel", cells]           removed, and ended if they have started
    ["start", cell, attempt, time, slot]
    ["end", {...}]              an attempt's record; with "again" the cell is queued once more
    ["stop", round]             everything is cancelled, and that round takes no more tickets

Writers hold the node's ledger lock. Readers need none.
"""

from __future__ import annotations

import heapq
import json
import os
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from ...common.errors import RefusedError
from ...common.files import append_whole, whole_lines
from ...protocol.sweep.journal import MOST_LOSSES, encode

FORMAT = 1
FILE_NAME = "journal.jsonl"


class QueuedCell(NamedTuple):
    cell: int
    round: int
    cost: float
    slots: int
    gpus: int
    config: int
    values: dict[str, str]


class Started(NamedTuple):
    ticket_at: int
    attempt: str
    time: float
    slot: int


class Journal:
    """Tickets stay on disk, known by their offsets, so that a long queue takes little memory."""

    def __init__(self, folder: str, *, writable: bool = True) -> None:
        self.folder = folder
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        self.fd = os.open(os.path.join(folder, FILE_NAME), flags, 0o600)
        self.end = 0
        self.rounds: dict[int, dict[str, Any]] = {}
        self.stopped_round = 0
        self.queued: dict[int, int] = {}
        self.held: dict[int, tuple[int, float]] = {}
        self.running: dict[int, Started] = {}
        self.cancelled: set[int] = set()
        self.setbacks: dict[tuple[int, bool], int] = {}
        """By cell and whether they were losses, the attempts of its ticket that were followed by another."""
        self.touched: set[int] | None = None
        """If set, gathers the cells that events name."""
        self._heaps: dict[tuple[int, int], list[tuple[float, int, int]]] = {}

    def close(self) -> None:
        os.close(self.fd)

    @property
    def has_work(self) -> bool:
        return bool(self.queued or self.held or self.running)

    def catch_up(self) -> None:
        for line in whole_lines(self.fd, self.end):
            try:
                event = json.loads(line)
            except ValueError:  # what a power cut left
                event = None
            if isinstance(event, list):
                self._apply(event)
            self.end += len(line) + 1

    def append(self, events: list[list[Any]]) -> None:
        """Catch up first, under the same lock. A torn last line is cut off."""
        if not events:
            return
        if not self.end:
            events = [["format", FORMAT], *events]
        lines = [encode(event).encode() + b"\n" for event in events]
        append_whole(self.fd, b"".join(lines), self.end)
        for event, line in zip(events, lines):
            self._apply(event)
            self.end += len(line)

    def ticket(self, offset: int) -> QueuedCell:
        line, whole, _ = os.pread(self.fd, 1024, offset).partition(b"\n")
        return QueuedCell(*json.loads(line if whole else next(whole_lines(self.fd, offset)))[1:])

    def heads(self) -> list[tuple[float, int, int, int]]:
        """The costliest queued cell of each size, costliest first: minus its cost, its offset, slots, GPUs."""
        heads = []
        for shape, heap in self._heaps.items():
            while heap and self.queued.get(heap[0][2]) != heap[0][1]:
                heapq.heappop(heap)
            if heap:
                heads.append((heap[0][0], heap[0][1], *shape))
        return sorted(heads)

    def lose_running(self, why: str) -> None:
        """Records the attempts of a pool that is no more."""
        self.append([["end", self.record(cell, "lost", note=why)] for cell in self.running])

    def record(self, cell: int, status: str, **fields: Any) -> dict[str, Any]:
        """How an attempt ended, and whether the cell runs again."""
        started = self.running[cell]
        ticket = self.ticket(started.ticket_at)
        if status in ("failed", "timeout"):
            retries = self.rounds[ticket.round]["configs"][ticket.config]["retries"]
            again = self.setbacks.get((cell, False), 0) < retries
        elif status == "lost" and self.setbacks.get((cell, True), 0) >= MOST_LOSSES:
            status, again = "failed", False
        else:
            again = status != "ok"
        which = {"cell": cell, "id": started.attempt, "round": ticket.round}
        where = {"started": started.time, "slot": started.slot, "slots": ticket.slots}
        # Under a scheduler only the task knows where it runs.
        node = {"node": self.rounds[ticket.round]["node"]} if "node" in self.rounds[ticket.round] else {}
        return {**which, "status": status, "again": again, **where, **node, **fields}

    def _apply(self, event: list[Any]) -> None:
        kind = event[0]
        cells: Iterable[int] = ()
        if kind == "add":
            cells = [event[1]]
            self._forget(event[1])
            self._queue(QueuedCell(*event[1:]), self.end)
        elif kind == "start" and event[1] in self.queued:
            cells = [event[1]]
            self.running[event[1]] = Started(self.queued.pop(event[1]), *event[2:])
        elif kind == "end":
            cells = [event[1]["cell"]]
            self._ended(event[1])
        elif kind == "hold":
            cells = event[1]
            self.held.update(
                {cell: (self.queued.pop(cell), event[2]) for cell in cells if cell in self.queued}
            )
        elif kind == "release":
            cells = event[1]
            for offset in [self.held.pop(cell)[0] for cell in cells if cell in self.held]:
                self._queue(self.ticket(offset), offset)
        elif kind in ("drop", "cancel", "stop"):
            cells = [*self.queued, *self.held, *self.running] if kind == "stop" else event[1]
            self.stopped_round = max(self.stopped_round, event[1] if kind == "stop" else 0)
            self.cancelled.update(cell for cell in cells if kind != "drop" and cell in self.running)
            for cell in cells:
                self._forget(cell)
        elif kind == "round":
            self.rounds[event[1]["round"]] = event[1]
        elif kind == "format" and event[1] > FORMAT:
            raise RefusedError("this run's journal was written by a newer fabfleet. Upgrade this one.")
        if self.touched is not None:
            self.touched.update(cells)

    def _queue(self, ticket: QueuedCell, offset: int) -> None:
        self.queued[ticket.cell] = offset
        heap = self._heaps.setdefault((ticket.slots, ticket.gpus), [])
        heapq.heappush(heap, (-ticket.cost, offset, ticket.cell))

    def _forget(self, cell: int) -> None:
        self.queued.pop(cell, None)
        self.held.pop(cell, None)
        if self.setbacks and cell not in self.running:
            self.setbacks.pop((cell, False), None)
            self.setbacks.pop((cell, True), None)

    def _ended(self, record: dict[str, Any]) -> None:
        cell = record["cell"]
        started = self.running.pop(cell, None)
        if started and record["again"] and cell not in self.cancelled:
            if record["status"] != "stopped":
                key = cell, record["status"] == "lost"
                self.setbacks[key] = self.setbacks.get(key, 0) + 1
            self._queue(self.ticket(started.ticket_at), started.ticket_at)
        self.cancelled.discard(cell)


def new_start(cell: int, slot: int) -> list[Any]:
    return ["start", cell, f"{cell}-{os.urandom(4).hex()}", round(time.time(), 4), slot]


def attempt_path(folder: str, attempt: str) -> str:
    """Its `{out}`. Its log is the same with `.log` added."""
    return f"{folder}/attempts/{attempt}"
