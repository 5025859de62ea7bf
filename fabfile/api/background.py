"""A sweep's controller in a thread of its own, so that `Run.wait` can give up on time while the sweep goes on."""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from ..debug import start_thread
from .base import Scope
from .run_status import RunStatus

if TYPE_CHECKING:
    from ..runs.handle import Counts
    from ..sweep.control import Show
    from ..sweep.engines.base import Progress


class _Detached(BaseException):
    """Raised in the controller's thread, to make it leave."""


class Background:
    _by_folder: ClassVar[dict[Path, Background]] = {}
    """Several `Run` objects may stand for one run, which can have only one controller."""

    def __init__(self) -> None:
        self.latest: tuple[Counts, Progress] | None = None
        self.ended = threading.Event()
        self._started = threading.Event()
        self._must_leave = False
        self._status: RunStatus | None = None
        self._error: Exception | None = None

    @classmethod
    def of(cls, folder: Path) -> Background | None:
        return cls._by_folder.get(folder)

    @classmethod
    def start(cls, scope: Scope, folder: Path, work: Callable[[Show], RunStatus]) -> Background:
        """Starts `work`, unless the run has such a thread already."""
        new = cls()
        found = cls._by_folder.setdefault(folder, new)
        if found is new:
            start_thread(lambda: new._run(scope, folder, work))
        return found

    def _run(self, scope: Scope, folder: Path, work: Callable[[Show], RunStatus]) -> None:
        try:
            with scope.working("the controller"):
                self._status = work(self._show)
        except _Detached:
            pass
        except Exception as error:
            self._error = error
        finally:
            del self._by_folder[folder]
            self.ended.set()
            self._started.set()

    def _show(self, counts: Counts, progress: Progress) -> None:
        if self._must_leave:
            raise _Detached
        self.latest = copy.copy(counts), progress
        self._started.set()

    def wait_until_started(self) -> None:
        self._started.wait()
        self.outcome()

    def outcome(self) -> RunStatus | None:
        """How the controller ended, or what it raised. None if it was detached, or has not ended."""
        if self._error:
            raise self._error
        return self._status

    def detach(self) -> None:
        self._must_leave = True
        self.ended.wait()
