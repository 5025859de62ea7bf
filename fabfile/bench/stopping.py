"""How `stop` reaches a benchmark's controller: through a mark in the run's folder.

A signal would not do, because the controller may be a notebook's kernel or a user's own program.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from ..debug import log, start_thread
from ..runs.folder import RunFolder

T = TypeVar("T")

_POLL_SECONDS = 0.1


class StoppedError(Exception):
    """Ends the benchmark's loop. It never leaves this package."""


def stop_mark(run: RunFolder) -> Path:
    return run.state / "stop"


class StopWatcher:
    def __init__(self) -> None:
        self._is_asked = False
        self._interruptions: list[Callable[[], object]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def watching(self, run: RunFolder) -> Iterator[None]:
        """Call it as the run's controller. A mark that is there already was meant for an earlier one."""
        mark, over = stop_mark(run), threading.Event()
        mark.unlink(missing_ok=True)

        def watch() -> None:
            while not mark.exists():
                if over.wait(_POLL_SECONDS):
                    return
            log.debug("the benchmark was asked to stop")
            self._interrupt()

        start_thread(watch)
        try:
            yield
        finally:
            over.set()
            self._interrupt()  # After Ctrl-C, a thread of `wait_for` may still be logging in.

    def _interrupt(self) -> None:
        with self._lock:
            self._is_asked = True
            interruptions = list(self._interruptions)
        for interrupt in interruptions:
            interrupt()

    def check(self) -> None:
        if self._is_asked:
            raise StoppedError

    @contextlib.contextmanager
    def interrupting(self, interrupt: Callable[[], object]) -> Iterator[None]:
        """If the mark appears during the block, `interrupt` is called from another thread."""
        with self._lock:
            self.check()
            self._interruptions.append(interrupt)
        try:
            yield
        finally:
            with self._lock:
                self._interruptions.remove(interrupt)

    def wait_for(self, work: Callable[[], T]) -> T:
        """Does work that cannot be interrupted, such as a login, in a thread that a stop does not wait for."""
        outcome: Future[T] = Future()
        done = threading.Event()

        def attempt() -> None:
            try:
                outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)
            done.set()

        with self.interrupting(done.set):
            start_thread(attempt)
            done.wait()
        self.check()
        return outcome.result()
