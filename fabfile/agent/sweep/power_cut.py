"""Repairs a run's journal after a power cut on this node, so that no row comes from files that the cut has damaged.

A system writes a file's name to disk within seconds, but its contents up to half a minute later. Flushing all that
quick cells write would slow them down, so the journal may reach the disk before the files that it speaks of. After
a restart, such lines are taken out again. The journal is then as if the cut had lost them, and the cells run again.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...common.files import remove_file
from ...common.json_lines import values_from
from ...common.trees import plain_size, predates_boot, size_of_files
from ...protocol.journal import DONE, AttemptRecord
from ..deploy.snapshot import find_outputs, finished_copies, is_whole
from ..reservations import Reservations
from .journal import FILE_NAME, attempt_path

_WRITEBACK_SECONDS = 60
"""What was written this long before a cut has reached the disk."""
_CLOCK_SLACK = 0.02
"""The times of files come from a coarser clock than those of records."""


class _Line(NamedTuple):
    offset: int
    size: int
    event: list[Any]


def repair_after_restart(folder: str, reservations: Reservations) -> None:
    """Call it before the run's journal is read. It costs one `stat` if that has been written since the boot."""
    path = os.path.join(folder, FILE_NAME)
    if predates_boot(path):
        with reservations.locked(), contextlib.suppress(OSError), open(path, "rb+", 0) as journal:
            if not any(entry.get("folder") == folder for entry in reservations.entries()):
                _forget_damaged_rounds(journal.fileno())
                _forget_damaged_attempts(journal.fileno(), folder)
                os.utime(path)


def _lines(fd: int) -> Iterator[_Line]:
    offset = 0
    for event, line in values_from(fd, 0):
        if event and isinstance(event, list):
            yield _Line(offset, len(line), event)
        offset += len(line) + 1


def _forget_damaged_rounds(fd: int) -> None:
    """Cuts off a round whose copy of the code is damaged. The controller then sends both again."""
    rounds = [line for line in _lines(fd) if line.event[0] == "round"]
    if rounds and os.path.isdir(code := rounds[-1].event[1]["code"]) and not is_whole(code):
        os.ftruncate(fd, min(line.offset for line in rounds if line.event[1]["code"] == code))
        remove_file(code + ".json")


def _forget_damaged_attempts(fd: int, folder: str) -> None:
    """Blanks the records of the last successes whose files may be damaged. Their attempts then count as lost."""
    running: set[int] = set()
    recent: deque[_Line] = deque()
    latest = 0.0
    for line in _lines(fd):
        if line.event[0] == "start":
            running.add(line.event[1])
            latest = max(latest, line.event[3])
        elif line.event[0] == "end":
            running.discard(line.event[1]["cell"])
            latest = max(latest, _end_of(line.event[1]))
            if line.event[1]["status"] in DONE:
                recent.append(line)
        while recent and _end_of(recent[0].event[1]) < latest - _WRITEBACK_SECONDS:
            recent.popleft()
    # A cell may leave an empty output on purpose, so those count only if the pool was cut off at its work.
    emptied = _remove_empty_outputs(folder, latest - _WRITEBACK_SECONDS) if running else []
    for offset, size, (_, record) in recent:
        out = attempt_path(folder, record["id"])
        began, ended = record["started"] - _CLOCK_SLACK, _end_of(record) + _CLOCK_SLACK
        if (
            plain_size(out + ".log") == 0  # a log is made only when there is something to write
            or size_of_files(out) < record.get("out_bytes", 0)
            or any(began <= written <= ended for written in emptied)
        ):
            os.pwrite(fd, b" " * size, offset)


def _end_of(record: AttemptRecord) -> float:
    return record["started"] + record.get("wall_s", 0)


def _remove_empty_outputs(folder: str, since: float) -> list[float]:
    """Removes them, or they would replace the controller's good copies. Returns when each was written."""
    times = []
    for copy in finished_copies(folder):
        for path in (f"{copy}/{found.name}" for found in find_outputs(copy)):
            if plain_size(path) == 0 and (written := os.lstat(path).st_mtime) >= since:
                times.append(written)
                remove_file(path)
    return times
