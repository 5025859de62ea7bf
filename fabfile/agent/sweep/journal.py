"""A run's queue on one node: an append-only file of events, and the state that they add up to.

protocol/journal.py describes the events. Writers hold the lock of the node's reservations, and
readers need no lock.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from ...common.errors import RefusedError
from ...common.files import append_whole, remove_file, replace_file
from ...common.json_lines import (
    encode_each,
    in_batches,
    line_at,
    lines_at,
    parse_each,
    parse_start,
    values_from,
)
from ...common.process_table import Identity, is_alive
from ...protocol.function import COPY
from ...protocol.journal import (
    DONE,
    FORMAT,
    MOST_LOSSES,
    AttemptDetails,
    AttemptRecord,
    Event,
    FileSettings,
    QueuedCell,
    RoundSettings,
    Start,
    Status,
    read_queued_cell,
)
from ...protocol.node import Resources
from ...scheduling.halving import Scores
from ...scheduling.quarantine import GpuTrials
from ..migrate import upgrade_event

FILE_NAME = "journal.jsonl"
DISK_FULL = "the node's disk is full"
ROOM_TO_START = 2**20
"""The free bytes without which no pool starts."""
_RESERVE_FILE = "ballast"
_RESERVE_BYTES = 2**18
_MOST_CLAIMED_BATCHES = 16
"""A claim stops at about a megabyte of cells."""
_CELLS_KEPT = 8

Head = tuple[float, int, Resources, int]
"""A queued cell: minus its cost, its offset, its size and its number."""


class RunningAttempt(NamedTuple):
    offset: int
    """Where the journal has the cell."""
    attempt: str
    time: float
    slot: int


class Journal:
    """A journal and its state. Queued cells stay on disk, known by their offsets, so a long queue stays small."""

    def __init__(self, folder: str, *, writable: bool = True, ordered: bool = True) -> None:
        """Only a reader that starts cells needs them `ordered`, which doubles their memory."""
        self._is_ordered = ordered
        self.folder = folder
        flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
        self.fd = os.open(os.path.join(folder, FILE_NAME), flags, 0o600)
        self.end = 0
        self.cell_at = functools.lru_cache(maxsize=_CELLS_KEPT)(self._read_cell)
        """The queued cell at an offset."""
        self.rounds: dict[int, RoundSettings] = {}
        self.stopped_round = 0
        self.expected: tuple[int, Identity] = 0, []
        self._failures: dict[int, int] = {}
        """By round that has `max_failures`, the cells that have failed for good."""
        self.refusals: dict[int, str] = {}
        """By round, why its function cannot be called here."""
        self.queued: dict[int, int] = {}
        self.held: dict[int, tuple[int, float]] = {}
        self.running: dict[int, RunningAttempt] = {}
        self.renewed: dict[int, int] = {}
        """By running cell of an earlier round, the offset of what it is in the latest."""
        self.claimed: dict[int, int] = {}
        """By queued cell, the slot whose worker may be running it. Orders treat it as a running cell."""
        self.cancelled: set[int] = set()
        self.evicted: set[int] = set()
        self.reruns: dict[tuple[int, bool], int] = {}
        """How often a cell was queued again, counted apart for losses (True) and failures (False)."""
        self.touched: set[int] | None = None
        """If this is a set, the cells that events name are added to it."""
        self.scores: defaultdict[int, Scores] = defaultdict(Scores)
        """By round, what `halving` compares a cell with."""
        self.gpu_trials = GpuTrials()
        self.failed_on: dict[int, tuple[str, ...]] = {}
        """By cell that runs again, the GPUs of its last failure."""
        self._heaps: dict[tuple[Resources, tuple[str, ...]], list[tuple[float, int, int]]] = {}

    def close(self) -> None:
        os.close(self.fd)

    @property
    def has_work(self) -> bool:
        return bool(self.queued or self.held or self.running)

    @property
    def latest_round(self) -> RoundSettings:
        return self.rounds[max(self.rounds)]

    @property
    def is_refused(self) -> bool:
        return bool(self.refusals) and max(self.rounds) in self.refusals

    @property
    def awaits_round(self) -> bool:
        """Whether an agent is still bringing the code of a later round."""
        return self.expected[0] > max(self.rounds) and is_alive(self.expected[1])

    def among(self, cells: Iterable[int]) -> list[int]:
        """Those of the cells that wait or run here."""
        return [cell for cell in cells if cell in self.queued or cell in self.held or cell in self.running]

    def catch_up(self) -> None:
        for event, line in values_from(self.fd, self.end):
            if event and isinstance(event, list):
                self._apply(cast(Event, upgrade_event(event)))
            self.end += len(line) + 1

    def append(self, events: Sequence[Event]) -> None:
        """Writes events, and applies them. Call `catch_up` first, under the same lock. A torn last line is cut off."""
        if not events:
            return
        if not self.end:
            events = [("format", FORMAT), *events]
        lines = encode_each(events)
        append_whole(self.fd, b"\n".join([*lines, b""]), self.end)
        for event, line in zip(events, lines):
            self._apply(event)
            self.end += len(line) + 1

    def make_reserve(self) -> None:
        """Takes some of the disk, which `append_using_reserve` gives back so that the last records can be written."""
        if not os.path.exists(path := os.path.join(self.folder, _RESERVE_FILE)):
            replace_file(path, [os.urandom(_RESERVE_BYTES)])

    def append_using_reserve(self, events: Sequence[Event]) -> None:
        try:
            self.append(events)
        except OSError:
            remove_file(os.path.join(self.folder, _RESERVE_FILE))
            self.append(events)

    def _read_cell(self, offset: int) -> QueuedCell:
        return _cell_in(parse_start(line_at(self.fd, offset).decode())[0])

    def file_settings(self, queued: QueuedCell) -> FileSettings:
        settings = self.rounds[queued.round]["configs"][queued.config]
        assert settings, "a task has the settings of its own cells"
        return settings

    def heads(self) -> list[Head]:
        """The costliest queued cell of each size. Those that have failed on a GPU count apart.

        The costliest comes first and, among equals, the one that needs most memory.
        """
        heads = []
        for (shape, _), heap in self._heaps.items():
            while heap and (self.queued.get(heap[0][2]) != heap[0][1] or heap[0][2] in self.claimed):
                heapq.heappop(heap)
            if heap:
                heads.append((heap[0][0], heap[0][1], shape, heap[0][2]))
        return sorted(heads, key=lambda head: (head[0], -head[2].memory, head[1])) if heads[1:] else heads

    def claim(self, slot: int, like: QueuedCell, most: int) -> list[QueuedCell]:
        """Claims the next cells of that size, for as long as they are of that round and file."""
        heap, key = self._heaps[like.resources, ()], batch_key(like)
        taken: dict[int, tuple[float, int, int]] = {}

        def offsets() -> Iterator[int]:
            while heap and len(taken) < most:
                _, offset, cell = item = heapq.heappop(heap)
                if self.queued.get(cell) == offset and cell not in self.claimed and cell not in taken:
                    taken[cell] = item
                    yield offset

        cells: list[QueuedCell] = []
        try:
            batches = itertools.islice(in_batches(lines_at(self.fd, offsets())), _MOST_CLAIMED_BATCHES)
            found = map(_cell_in, itertools.chain.from_iterable(map(parse_each, batches)))
            cells += itertools.takewhile(lambda queued: batch_key(queued) == key, found)
            self.append([("claim", slot, [queued.cell for queued in cells])])
        finally:
            for cell in taken.keys() - self.claimed.keys():
                heapq.heappush(heap, taken[cell])
        return cells

    def lose_running(self, why: str = "its pool was killed, or the node restarted") -> None:
        """Records the attempts of a pool that has died."""
        self.append([("claim", slot, []) for slot in set(self.claimed.values())])
        records = [self.record(cell, "lost", {"note": why}) for cell in self.running]
        self.append([event for record in records for event in self.ending(record)])

    def ending(self, record: AttemptRecord) -> list[Event]:
        """The events for an attempt's end. Once a later round has begun, no cell is retried with earlier code."""
        is_outdated = record["round"] < max(self.rounds) and record["cell"] not in self.renewed
        return (
            [("end", record), ("drop", [record["cell"]])]
            if is_outdated and record["again"]
            else [("end", record)]
        )

    def outdated(self, round: int) -> list[int]:
        """The running cells that would go on in a round before this one."""
        if min(self.rounds, default=round) >= round:
            return []
        offsets = {cell: self.renewed.get(cell, started.offset) for cell, started in self.running.items()}
        return [cell for cell, offset in offsets.items() if self.cell_at(offset).round < round]

    def record(self, cell: int, status: Status, details: AttemptDetails) -> AttemptRecord:
        """How an attempt ended, and whether the cell runs again."""
        started = self.running[cell]
        queued = self.cell_at(started.offset)
        if status in ("failed", "timeout"):
            again = self.reruns.get((cell, False), 0) < self.file_settings(queued)["retries"]
        elif status == "lost" and self.reruns.get((cell, True), 0) >= MOST_LOSSES:
            status, again = "failed", False
        else:
            again = status not in DONE
        record: AttemptRecord = {
            "cell": cell,
            "id": started.attempt,
            "round": queued.round,
            "status": status,
            "again": again,
            "started": started.time,
            "slot": started.slot,
            "slots": queued.slots,
            **details,
        }
        settings = self.file_settings(queued)
        if "collect" in settings and details.get("files", True):
            record["collect"] = settings["collect"]
        if node := self.rounds[queued.round].get("node"):
            record["node"] = node
        return record

    def judge_gpus(self, record: AttemptRecord) -> None:
        """Adds a trial or a verdict to the record. Those of earlier attempts must have been appended."""
        if "gpus" not in record or "node" in record:
            return
        cell, gpus, trials = record["cell"], record["gpus"], self.gpu_trials
        if record["status"] in DONE and (faulty := trials.proven_faulty_by(cell, gpus)):
            record["bad_gpus"] = faulty
        elif (
            record["status"] == "failed"
            and "cause" not in record
            and trials.deserves_trial(cell, gpus, record.get("wall_s", 0), self.latest_round["gpus"])
        ):
            record["again"] = record["gpu_trial"] = True

    def _apply(self, event: Event) -> None:
        cells: Iterable[int] = ()
        if event[0] == "add":
            cells = [event[1]]
            if event[1] not in self.claimed:
                if self.held or self.failed_on or self.reruns:
                    self._forget(event[1])
                self.queued[event[1]] = self.end
                if self._is_ordered:
                    self._queue(read_queued_cell(event[1:]), self.end)
        elif event[0] == "end":
            cells = [event[1]["cell"]]
            self._ended(event[1])
        elif event[0] == "renew":
            if (cell := event[1][0]) in self.running:
                self.renewed[cell] = self.end
        elif event[0] == "start":
            if event[1] in self.queued:
                cells = [event[1]]
                self.claimed.pop(event[1], None)
                self.running[event[1]] = RunningAttempt(self.queued.pop(event[1]), *event[2:5])
        elif event[0] == "hold":
            cells = event[1]
            free = [cell for cell in cells if cell not in self.claimed]
            self.held.update(
                {cell: (self.queued.pop(cell), event[2]) for cell in free if cell in self.queued}
            )
        elif event[0] == "claim":
            cells = self._unclaim(event[1])
            self.claimed.update({cell: event[1] for cell in event[2] if cell in self.queued})
        elif event[0] == "release":
            cells = event[1]
            for offset in [self.held.pop(cell)[0] for cell in cells if cell in self.held]:
                self._queue(self.cell_at(offset), offset)
        elif event[0] == "drop":
            cells = event[1]
            for cell in cells:
                self._forget(cell)
        elif event[0] == "cancel":
            cells = event[1]
            self._cancel(cells)
        elif event[0] == "evict":
            self.evicted.update(self.running.keys() & event[1])
        elif event[0] == "stop":
            cells = [*self.queued, *self.held, *self.running]
            self.stopped_round = max(self.stopped_round, event[1])
            self._cancel(cells)
        elif event[0] == "round":
            if event[1]["round"] not in self.rounds:
                self.gpu_trials = GpuTrials()  # `resume` gives every GPU another chance
            self.rounds[event[1]["round"]] = event[1]
        elif event[0] == "scores":
            self.scores[event[1]].add(event[2])
        elif event[0] == "expect":
            self.expected = event[1], event[2]
        elif event[0] == "format" and event[1] > FORMAT:
            raise RefusedError("this run's journal was written by a newer fabfleet. Upgrade this one.")
        if self.touched is not None:
            self.touched.update(cells)

    def _queue(self, queued: QueuedCell, offset: int) -> None:
        self.queued[queued.cell] = offset
        if self._is_ordered:
            heap = self._heaps.setdefault((queued.resources, self.failed_on.get(queued.cell, ())), [])
            heapq.heappush(heap, (-queued.cost, offset, queued.cell))

    def _unclaim(self, slot: int) -> list[int]:
        cells = [cell for cell, at in self.claimed.items() if at == slot]
        for cell in cells:
            del self.claimed[cell]
            if cell in self.cancelled:
                self.cancelled.remove(cell)
                self._forget(cell)
            else:
                self._queue(self.cell_at(self.queued[cell]), self.queued[cell])
        return cells

    def _cancel(self, cells: Iterable[int]) -> None:
        for cell in cells:
            if cell in self.running or cell in self.claimed:
                self.cancelled.add(cell)
            self._forget(cell)

    def _forget(self, cell: int) -> None:
        if cell in self.claimed:
            return
        self.queued.pop(cell, None)
        self.held.pop(cell, None)
        if self.failed_on.pop(cell, None):
            self.gpu_trials.forget(cell)
        if self.reruns and cell not in self.running:
            self.reruns.pop((cell, False), None)
            self.reruns.pop((cell, True), None)

    def _ended(self, record: AttemptRecord) -> None:
        cell = record["cell"]
        started = self.running.pop(cell, None)
        if self.claimed.pop(cell, None) is not None:
            del self.queued[cell]
        if "refused" in record:
            self.refusals.setdefault(record["round"], record["refused"])
        runs_again = record["again"] and cell not in self.cancelled
        if "gpus" in record and record["status"] not in ("stopped", "lost"):
            is_ok, is_trial = record["status"] in DONE, runs_again and "gpu_trial" in record
            self.gpu_trials.note(
                cell, record["gpus"], is_ok, record["started"], record.get("wall_s", 0), is_trial
            )
            self.failed_on.pop(cell, None)
            self.failed_on.update({cell: tuple(record["gpus"])} if runs_again else {})
        renewed = self.renewed.pop(cell, None)
        if renewed and record["status"] not in DONE and cell not in self.cancelled:
            self._forget(cell)
            self._queue(self.cell_at(renewed), renewed)
        elif started and runs_again:
            if record["status"] != "stopped" and "gpu_trial" not in record:
                key = cell, record["status"] == "lost"
                self.reruns[key] = self.reruns.get(key, 0) + 1
            self._queue(self.cell_at(started.offset), started.offset)
        self.cancelled.discard(cell)
        self.evicted.discard(cell)
        if record["status"] not in DONE and not record["again"]:
            self._count_failure(record["round"])

    def _count_failure(self, round: int) -> None:
        """Stops the round at `max_failures`, since cells may fail much faster than a controller hears of it."""
        files = self.rounds[round]["configs"] if round == max(self.rounds, default=None) else ()
        if limit := next((file.get("max_failures") for file in files if file), None):
            self._failures[round] = self._failures.get(round, 0) + 1
            if self._failures[round] == limit:
                self._apply(("stop", round))


def _cell_in(event: list[Any]) -> QueuedCell:
    event = upgrade_event(event)
    return read_queued_cell(event[1] if event[0] == "renew" else event[1:])


def batch_key(queued: QueuedCell) -> tuple[int, int, str | None]:
    """Only calls with equal keys can go to one worker together."""
    return queued.round, queued.config, queued.values.get(COPY)


def new_start(cell: int, slot: int) -> Start:
    return "start", cell, f"{cell}-{os.urandom(4).hex()}", round(time.time(), 4), slot


def attempt_path(folder: str, attempt: str) -> str:
    """The attempt's `{out}`. Its log has the same path with `.log` added."""
    return f"{folder}/attempts/{attempt}"
