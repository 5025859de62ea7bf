"""The waits that a pool leaves to threads, so that one cell's files neither hold up another nor add to its time."""

from __future__ import annotations

import _thread
import contextlib
import itertools
import math
import os
import select
import signal
import sys
import time
from collections.abc import Callable

from ...common.trees import flush_files, is_folder, size_of_files, walk
from ...protocol.journal import AttemptDetails

_MOST_FLUSHED = 1000


def _start(work: Callable[[], None]) -> bool:
    """Starts a thread, and says whether the account's limits allowed that."""
    try:
        _thread.start_new_thread(work, ())
    except RuntimeError:
        return False
    return True


def note_size(out: str, details: AttemptDetails) -> None:
    """Adds the size of an attempt's `{out}` to its record, so that power_cut.py can tell whether it is whole."""
    if size := size_of_files(out):
        details["out_bytes"] = size


class Flushes:
    """Writes attempts' files to disk ahead of their records, so that no record names what a power cut has lost."""

    def __init__(self) -> None:
        self._done: list[Callable[[], None]] = []

    def start(self, out: str, details: AttemptDetails, then: Callable[[], None]) -> None:
        """Measures and flushes an attempt's files, and wakes the pool, whose next `finish` calls `then`."""

        def run() -> None:
            try:
                note_size(out, details)
                found = walk(out) if is_folder(out) else ()
                paths = (f"{out}/{each.name}" for each in found if each.kind == "file")
                flush_files([*itertools.islice(paths, _MOST_FLUSHED), out + ".log"], skip_errors=True)
            finally:
                self._done.append(then)
                os.kill(os.getpid(), signal.SIGCHLD)

        if not _start(run):
            run()

    def finish(self) -> None:
        while self._done:
            self._done.pop(0)()


class ExitTime:
    """Notes when a child exits, even if the pool is busy then. The child is left for the pool to reap."""

    def __init__(self, pid: int) -> None:
        self.at = math.inf
        """The time by `time.monotonic`, once it is known."""
        self._pid = pid
        _start(self._run)

    def _run(self) -> None:
        with contextlib.suppress(OSError):  # the pool has reaped it, and so knows the time itself
            if sys.platform == "darwin" and not hasattr(os, "waitid"):  # which came with Python 3.13 there
                with contextlib.closing(select.kqueue()) as queue:
                    # For a child that has exited already, this returns at once with an error as its event.
                    queue.control(
                        [select.kevent(self._pid, select.KQ_FILTER_PROC, fflags=select.KQ_NOTE_EXIT)], 1
                    )
            else:
                os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOWAIT)
            self.at = time.monotonic()
