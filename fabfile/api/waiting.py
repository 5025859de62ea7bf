"""Waits for a run of any kind to end."""

from __future__ import annotations

import math
import time

from ..errors import InputError, RunBusyError, WaitTimeoutError
from ..runs.folder import RunFolder
from ..runs.handle import Counts
from ..sweep.control import Show
from ..sweep.engines.base import Progress
from .background import Background
from .progress import progress_display
from .rounds import drive, later_round
from .run import Run, RunStatus

_REDRAW_SECONDS = 0.1
_POLL_SECONDS = 0.5


def wait_for(run: Run, timeout: float | None, progress: bool | None) -> RunStatus:
    deadline = time.monotonic() + (math.inf if timeout is None else timeout)
    with progress_display(progress) as show:
        while True:
            folder = RunFolder(run.folder)
            if folder.finished and not Background.of(run) and folder.info.get("state") != "planned":
                status: RunStatus | None = run.status()
            else:
                background = Background.start(run, lambda show: _follow(run, show))
                while not background.ended.wait(max(0, min(_REDRAW_SECONDS, deadline - time.monotonic()))):
                    if background.latest:
                        show(*background.latest)
                    if time.monotonic() >= deadline:
                        raise WaitTimeoutError(f"the run {run.name} has not ended after {timeout:g} s")
                status = background.outcome()
            if status:  # otherwise another thread has detached it, to resume it or watch it itself
                show(*_as_progress(status))
                return status


def watch(run: Run, show: Show) -> RunStatus:
    folder = run._require("watch", "sweep")
    if folder.info.get("state") == "planned":
        raise InputError(f"the run {run.name} is only a plan. Start it with: resume --run {run.name}")
    with later_round(run._scope, folder, None) as begun:
        return drive(run, begun, show, detach=False, owns=False)


def _follow(run: Run, show: Show) -> RunStatus:
    """Drives a sweep that has no controller. Any other run is only looked at, until it ends."""
    while True:
        if run.kind == "sweep":
            try:
                return watch(run, show)
            except RunBusyError:
                status = run.status(ask_nodes=False)
        else:
            status = run.collect()
        folder = RunFolder(run.folder)
        is_abandoned = run.kind == "bench" and not folder.has_controller
        if status.state not in ("running", "unfinished") or is_abandoned:
            return status
        show(*_as_progress(status))
        time.sleep(_POLL_SECONDS)


def _as_progress(status: RunStatus) -> tuple[Counts, Progress]:
    counts = Counts(status.total, status.ok, status.failed, status.running, status.queued)
    return counts, Progress(status.running)
