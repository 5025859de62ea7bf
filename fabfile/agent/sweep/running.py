"""Finds the attempts that run now, from journals and reservations alone, so it works beside a pool of any version."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import re
import time
from collections.abc import Iterable

from ...common import logs
from ...common.files import whole_lines
from ...protocol.request import handles
from ...protocol.sweep.running import GetRunning, ReadLog, ReadMetrics
from ...protocol.sweep.status import AttemptView
from ..deploy.setup import HEARTBEAT, HEARTBEAT_SECONDS
from ..reservations import Entry, Reservations
from ..session import Session
from .journal import FILE_NAME, attempt_path
from .memory import memory_by_attempt

_ENDED_CELL = re.compile(rb'\["end",\{"cell":(\d+),')
_SILENT_TASK = 12 * HEARTBEAT_SECONDS
"""A task whose heartbeat is this old has been killed. A shared disk may show it a minute late."""


class _OpenAttempts:
    """The starts in one journal that have no end. Only those are parsed, so that a long journal is read quickly."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offset = 0
        self._starts: dict[bytes, bytes] = {}
        self._round = b""

    def views(self, alias: str) -> list[AttemptView]:
        with open(os.path.join(self._folder, FILE_NAME), "rb") as file:
            for line in whole_lines(file.fileno(), self._offset):
                self._offset += len(line) + 1
                if line.startswith(b'["start",'):
                    self._starts[line[9:].partition(b",")[0]] = line
                elif ended := _ENDED_CELL.match(line):
                    self._starts.pop(ended[1], None)
                elif line.startswith(b'["round",') or (
                    line.startswith(b'["since",') and b'["round",' in line[:24]
                ):
                    self._round = line
        with contextlib.suppress(ValueError):
            event = json.loads(self._round)
            alias = (event[2] if event[0] == "since" else event)[1].get("node", alias)
        views = []
        for line in self._starts.values():
            with contextlib.suppress(ValueError):  # a power cut left this line
                cell, attempt, began, slot = json.loads(line)[1:5]
                log, age = attempt_path(self._folder, attempt) + ".log", max(0, round(time.time() - began, 1))
                views.append(AttemptView(cell=cell, node=alias, age_s=age, id=attempt, slot=slot, log=log))
        return views


def _live_tasks(run_folder: str) -> list[str]:
    """Slurm's tasks run on other machines, where only their heartbeats can be seen."""
    live = []
    for path in glob.glob(f"{glob.escape(run_folder)}/tasks/*/{HEARTBEAT}"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - os.path.getmtime(path) < _SILENT_TASK:
                live.append(os.path.dirname(path))
    return live


def _describe(by_folder: dict[str, list[AttemptView]], entries: list[Entry]) -> None:
    """Adds what the logs say, and what the reservations tell of the pools on this machine."""
    pools = [entry for entry in entries if entry.get("folder") in by_folder]
    held = {(pool["folder"], slot): each for pool in pools for each in pool["held"] for slot in each["slots"]}
    leaders: dict[int, str] = {}
    for folder, views in by_folder.items():
        for view in views:
            tail = logs.log_tail(view["log"])
            view["last_line"], view["metrics"] = logs.last_line(tail), logs.latest_metrics(tail)
            holding = held.get((folder, view["slot"]), {})
            view["gpus"] = holding.get("gpus", [])
            if process := holding.get("process"):
                leaders[process[0]] = view["id"]
    memory = memory_by_attempt(leaders, {pool["owner"][0] for pool in pools}) if leaders else {}
    for view in (view for views in by_folder.values() for view in views if view["id"] in memory):
        view["memory_mb"] = memory[view["id"]]


def in_run(session: Session, run_folder: str, pools: list[Entry], details: bool) -> list[AttemptView]:
    """`pools` are the run's own. A node that runs nothing reads no journal."""
    known: dict[str, _OpenAttempts] = session.kept.get(f"running {run_folder}", {})
    folders = [run_folder] if any(pool["held"] for pool in pools) else _live_tasks(run_folder)
    readers = {folder: known.get(folder) or _OpenAttempts(folder) for folder in folders}
    session.kept[f"running {run_folder}"] = known | readers
    by_folder = {folder: reader.views(session.alias) for folder, reader in readers.items()}
    if details:
        _describe(by_folder, pools)
    views = [view for views in by_folder.values() for view in views]
    for view in views:
        view["log"] = os.path.relpath(view["log"], session.state)
    return views


def in_batches(folders: Iterable[str], reservations: Reservations) -> list[AttemptView]:
    """For a Dask worker, where each cell has a journal of its own."""
    by_folder = {}
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):  # it has just been handed over
            by_folder[folder] = _OpenAttempts(folder).views("")
    _describe(by_folder, reservations.reap())
    return [view for views in by_folder.values() for view in views]


def pools_of(session: Session, run_folder: str) -> list[Entry]:
    return [entry for entry in Reservations(session.alias).reap() if entry.get("folder") == run_folder]


@handles(GetRunning)
def get_running(session: Session, folder: str, details: bool) -> list[AttemptView]:
    run_folder = os.path.join(session.state, folder)
    return in_run(session, run_folder, pools_of(session, run_folder), details)


@handles(ReadMetrics)
def read_metrics(session: Session, log: str) -> list[logs.Metrics]:
    return logs.read_metrics(os.path.join(session.state, log))


@handles(ReadLog)
def read_log(session: Session, log: str, start: int, most: int) -> tuple[int, str]:
    start, piece = logs.log_piece(os.path.join(session.state, log), start, most)
    return start, piece.decode("latin-1")
