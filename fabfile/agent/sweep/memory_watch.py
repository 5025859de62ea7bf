"""Ends a cell whose processes together outgrow the memory that it declared. It needs no root and no cgroup."""

from __future__ import annotations

import math
import os
import signal
import time

from ...common import processes
from ...protocol.resources import memory_text
from ...protocol.sweep.journal import AttemptDetails, Status, add_note
from ..process_memory import own_bytes, resident_bytes
from .memory import processes_by_attempt

_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0
_IDLE_FACTOR = 10
"""Watching takes at most about one part in this many of a core."""


class _Watched:
    def __init__(self, leader: int, attempt: str, limit: int) -> None:
        self.leader = leader
        self.attempt = attempt
        self.limit = limit
        self.pids = [leader]
        self.peak = 0
        self.has_outgrown = False


class MemoryWatch:
    def __init__(self) -> None:
        self.due = math.inf
        """When `check` should be called next."""
        self._cells: dict[int, _Watched] = {}
        self._search_at = 0.0

    def add(self, cell: int, leader: int, attempt: str, memory: int) -> None:
        """`memory` is in MiB."""
        self._cells[cell] = _Watched(leader, attempt, memory * 2**20)
        self.due = min(self.due, time.monotonic() + _SHORTEST_PAUSE)

    def check(self) -> None:
        if time.monotonic() >= self._search_at:
            self._search()
        began = time.monotonic()
        sizes = resident_bytes({pid for watched in self._cells.values() for pid in watched.pids})
        for watched in self._cells.values():
            size = sum(sizes.get(pid, 0) for pid in watched.pids)
            if size > min(watched.limit, 1.1 * watched.peak):
                # The exact figure is slow to get, and can only be smaller.
                size = sum(own_bytes(pid, sizes[pid]) for pid in watched.pids if pid in sizes)
                watched.peak = max(watched.peak, size)
            if size > watched.limit:
                watched.has_outgrown = True
                self._search()
                # With time to tidy up it would go on growing.
                processes.send(watched.pids, signal.SIGKILL)
        self.due = _next_time(began, _SHORTEST_PAUSE) if self._cells else math.inf

    def _search(self) -> None:
        """It reads every process of the machine, so on a crowded one it is done less often than measuring."""
        began = time.monotonic()
        leaders = {watched.leader: watched.attempt for watched in self._cells.values()}
        found: dict[str, list[int]] = {}
        for pid, attempt in processes_by_attempt(leaders, [os.getpid()]).items():
            found.setdefault(attempt, []).append(pid)
        for watched in self._cells.values():
            watched.pids = found.get(watched.attempt, [])
        self._search_at = _next_time(began, 0)

    def conclude(self, cell: int, status: Status, details: AttemptDetails) -> None:
        """Adds what was measured to the details of an attempt that has ended."""
        if not (watched := self._cells.pop(cell, None)):
            return
        peak = round(watched.peak / 1e6, 1)
        if peak > details.get("max_rss_mb", 0):
            details["max_rss_mb"] = peak
        if watched.has_outgrown and status == "failed":
            details["cause"] = "memory"
            reached, limit = memory_text(watched.peak / 2**20), memory_text(watched.limit / 2**20)
            add_note(details, f"it was ended at {reached}, above its memory of {limit}")


def _next_time(began: float, least: float) -> float:
    now = time.monotonic()
    return now + max(least, min(_LONGEST_PAUSE, _IDLE_FACTOR * (now - began)))
