"""Looks at a run's journals without running anything: counts, live logs, and cleaning up."""

from __future__ import annotations

import contextlib
import json
import os
import re
import time
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from ...common import logs, nfs
from ...common.errors import RefusedError
from ...common.files import list_folder, remove_tree, whole_lines
from ...common.logs import error_line, last_line, latest_metrics, log_tail
from ...common.trees import freeable_bytes, plain_size, read_plain, shown_name
from ...protocol.journal import DONE, HEARTBEAT, HEARTBEAT_SECONDS, AttemptRecord, Cursor, End, Start
from ...protocol.request import handles
from ...protocol.sweep import (
    AttemptView,
    CellEnding,
    Clean,
    FollowLogs,
    GetProgress,
    GetRunning,
    KnownOutputs,
    LogFrame,
    ReadLog,
    ReadMetrics,
    RunProgress,
)
from ..deploy import content
from ..deploy.snapshot import finished_copies, strays_of
from ..migrate import upgrade_event
from ..reservations import ReservationEntry, Reservations
from ..session import Session
from .checkpoints import checkpoint_path, run_folder_of
from .delivery import changed_outputs, checked_offset, has_contents
from .journal import FILE_NAME, attempt_path
from .memory import memory_by_attempt
from .peer_files import peer_process

# ---- The attempts that run now. Journals and reservations alone tell, so this works beside a pool of any version.

_ENDED_CELL = re.compile(rb'\["end",\{"cell":(\d+),')
_SILENT_TASK = 12 * HEARTBEAT_SECONDS
"""A task whose heartbeat is this old has been killed."""


class _OpenAttempts:
    """The starts in one journal that have no end. Only those are parsed, so that a long journal is read quickly."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._offset = 0
        self._starts: dict[bytes, bytes] = {}
        self._round = b""
        self._values: dict[str, str] = {}

    def values(self, view: AttemptView) -> dict[str, str]:
        """The placeholders that only this node knows, for one of `views`."""
        checkpoint = checkpoint_path(run_folder_of(self._folder), view["cell"])
        out = attempt_path(self._folder, view["id"])
        return {**self._values, "out": out, "slot": str(view["slot"]), "checkpoint": checkpoint}

    def views(self, alias: str) -> list[AttemptView]:
        with open(os.path.join(self._folder, FILE_NAME), "rb") as file:
            for line in whole_lines(file.fileno(), self._offset):
                self._offset += len(line) + 1
                if line.startswith(b'["start",'):
                    self._starts[line[9:].partition(b",")[0]] = line
                elif ended := _ENDED_CELL.match(line):
                    self._starts.pop(ended[1], None)
                elif b'["round",' in line[:24]:
                    self._round = line
        with contextlib.suppress(ValueError):
            settings = upgrade_event(json.loads(self._round))[1]
            alias, self._values = settings.get("node", alias), settings.get("values", {})
        views = []
        for line in self._starts.values():
            with contextlib.suppress(ValueError):  # a power cut left this line
                cell, attempt, began, slot = json.loads(line)[1:5]
                log, age = attempt_path(self._folder, attempt) + ".log", max(0, round(time.time() - began, 1))
                views.append(AttemptView(cell=cell, node=alias, age_s=age, id=attempt, slot=slot, log=log))
        return views


def _live_tasks(run_folder: str) -> list[str]:
    """The folders of Slurm's live tasks. They run on other machines, so only their heartbeats can be seen."""
    tasks = [f"{run_folder}/tasks/{name}" for name in list_folder(f"{run_folder}/tasks")]
    nfs.refresh_each(tasks)
    live = [task for task in tasks if nfs.was_touched_within(f"{task}/{HEARTBEAT}", _SILENT_TASK)]
    nfs.refresh_each(f"{task}/attempts" for task in live)
    return live


def _describe_running(by_folder: dict[str, list[AttemptView]], entries: list[ReservationEntry]) -> None:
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
                if holding.get("attempt") == view["id"]:  # or the slot has just passed on
                    view["pid"], view["folder"] = process[0], holding["cwd"]
    memory = memory_by_attempt(leaders, {pool["owner"][0] for pool in pools}) if leaders else {}
    for view in (view for views in by_folder.values() for view in views if view["id"] in memory):
        view["memory_mb"] = memory[view["id"]]


def in_run(
    session: Session, run_folder: str, pools: list[ReservationEntry], details: bool
) -> list[AttemptView]:
    """The attempts that a run has going, given its `pools`. A node that runs nothing reads no journal."""
    known: dict[str, _OpenAttempts] = session.kept.get(f"running {run_folder}", {})
    folders = [run_folder] if any(pool["held"] for pool in pools) else _live_tasks(run_folder)
    readers = {folder: known.get(folder) or _OpenAttempts(folder) for folder in folders}
    session.kept[f"running {run_folder}"] = known | readers
    by_folder = {folder: reader.views(session.alias) for folder, reader in readers.items()}
    if details:
        _describe_running(by_folder, pools)
    views = [view for views in by_folder.values() for view in views]
    for view in views:
        view["log"] = os.path.relpath(view["log"], session.state)
    for folder, own in by_folder.items() if details else ():
        for view in own:
            view["values"] = readers[folder].values(view)
    return views


def in_batches(folders: Iterable[str], reservations: Reservations) -> list[AttemptView]:
    """The attempts that a Dask worker has going, where each cell has a journal of its own."""
    by_folder = {}
    for folder in folders:
        with contextlib.suppress(FileNotFoundError):  # it has just been handed over
            by_folder[folder] = _OpenAttempts(folder).views("")
    _describe_running(by_folder, reservations.reap())
    return [view for views in by_folder.values() for view in views]


def pools_of(session: Session, run_folder: str) -> list[ReservationEntry]:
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


# ---- Counts, live logs, and cleaning up

_ENOUGH_FOR_AN_ETA = 1000
_MOST_LOGS = 20_000
_EVENTS = (b'["start",', b'["end",')


def journals_in(run_folder: str) -> dict[str, str]:
    """Folders by journal name: a pool's is "", and Slurm's tasks have one each."""
    tasks = {name: f"{run_folder}/tasks/{name}" for name in list_folder(f"{run_folder}/tasks")}
    folders = {**tasks, "": run_folder}
    return {name: path for name, path in folders.items() if os.path.exists(f"{path}/{FILE_NAME}")}


def attempt_events(folder: str, cursor: Cursor | int | None) -> Iterator[tuple[Start | End, int]]:
    """Each start and end after a cursor or an offset, with the offset that follows it."""
    with open(os.path.join(folder, FILE_NAME), "rb") as file:
        at = cursor if isinstance(cursor, int) else checked_offset(file.fileno(), cursor)
        for line in whole_lines(file.fileno(), at):
            at += len(line) + 1
            if line.startswith(_EVENTS):
                with contextlib.suppress(ValueError):
                    yield json.loads(line), at


@handles(GetProgress)
def progress(session: Session, folder: str, cursors: dict[str, Cursor], details: bool) -> RunProgress:
    run_folder = os.path.join(session.state, folder)
    pools = pools_of(session, run_folder)
    attempts = in_run(session, run_folder, pools, details)
    ended: list[CellEnding] = []
    uncollected: deque[AttemptView] = deque(maxlen=None if details else _ENOUGH_FOR_AN_ETA)
    logs_read: Counter[bool] = Counter()
    for name, path in journals_in(run_folder).items():
        below_state = os.path.relpath(path, session.state)
        for event, _ in attempt_events(path, cursors.get(name)):
            if event[0] == "end" and (not event[1]["again"] or "refused" in event[1]):
                record = event[1]
                record["status"] = "failed" if "refused" in record else record["status"]
                ended.append((record["cell"], record["round"], record["status"]))
                uncollected.append(view := _ended_view(record, session.alias))
                if details:
                    view["log"] = attempt_path(below_state, record["id"]) + ".log"
                    logs_read[record["status"] == "ok"] += 1
                    is_read = logs_read[record["status"] == "ok"] <= _MOST_LOGS
                    _describe(view, record, os.path.join(session.state, view["log"]) if is_read else None)
    running = sum(len(pool["held"]) for pool in pools)
    return {"running": running, "ended": ended, "attempts": attempts, "uncollected": list(uncollected)}


def _ended_view(record: AttemptRecord, alias: str) -> AttemptView:
    return {
        "cell": record["cell"],
        "node": record.get("node", alias),
        "age_s": record.get("wall_s", 0),
        "id": record["id"],
        "status": record["status"],
        "round": record["round"],
    }


def _describe(view: AttemptView, record: AttemptRecord, log: str | None) -> None:
    tail = record.get("last_line", "").encode()
    if log and not (record["status"] in DONE and tail.startswith(b"{")):
        tail = log_tail(log)
    view["last_line"], view["metrics"] = last_line(tail), latest_metrics(tail)
    if "max_rss_mb" in record:
        view["memory_mb"] = record["max_rss_mb"]
    if record["status"] not in DONE:
        view["error_line"] = error_line(tail) if log else "its log was not read; collect it first"
        if "exit_code" in record:
            view["exit_code"] = record["exit_code"]
        if "note" in record:
            view["note"] = record["note"]


class _FollowedLog:
    def __init__(self, cell: int, path: str) -> None:
        self.cell = cell
        self.path = path
        self.sent = 0


@handles(FollowLogs)
def follow(session: Session, folder: str, cell: int | None, most: int | None) -> bool:
    def send(frame: LogFrame) -> None:
        if isinstance(frame, bytes):
            session.wire.send_bytes(frame, flush=False)
        else:
            session.wire.send(frame, flush=False)

    run_folder = os.path.join(session.state, folder)
    goes_on = bool(pools_of(session, run_folder))
    is_first = "follow" not in session.kept
    offsets: dict[str, int]
    logs: dict[str, _FollowedLog]
    offsets, logs = session.kept.setdefault("follow", ({}, {}))
    ended = set()
    for name, path in journals_in(run_folder).items():
        for event, offset in attempt_events(path, offsets.get(name, 0)):
            offsets[name] = offset
            if event[0] == "start" and cell in (None, event[1]):
                logs[event[2]] = _FollowedLog(event[1], attempt_path(path, event[2]) + ".log")
            elif event[0] == "end":
                ended.add(event[1]["id"])
                if event[1]["cell"] == cell and not event[1]["again"] and not is_first:
                    send((event[1]["cell"], ""))
    nfs.refresh_each({os.path.dirname(log.path) for log in logs.values()})  # Slurm's tasks write elsewhere.
    for attempt, log in list(logs.items()):
        if not (is_first and attempt in ended) and (size := plain_size(log.path)) is not None:
            if is_first and most:
                log.sent = max(0, size - most)
            send((log.cell, attempt))
            for chunk in read_plain(log.path, log.sent):
                send(chunk)
                log.sent += len(chunk)
        if attempt in ended:
            del logs[attempt]
    return goes_on


@handles(Clean)
def clean(
    session: Session,
    folder: str,
    cursors: dict[str, Cursor],
    outputs: KnownOutputs,
    force: bool,
    dry_run: bool,
) -> int:
    run_folder = os.path.join(session.state, folder)
    if pools_of(session, run_folder) or peer_process(run_folder):
        raise RefusedError("the run is still going there. Stop it first.")
    if not force:
        _refuse_to_lose(run_folder, cursors, outputs)
    size = freeable_bytes(run_folder) + content.bytes_only_for(session, run_folder)
    if not dry_run:
        remove_tree(run_folder)
        content.remove_unused(session)
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(run_folder))
    return size


def _refuse_to_lose(run_folder: str, cursors: dict[str, Cursor], outputs: KnownOutputs) -> None:
    uncollected = sum(
        event[0] == "end"
        for name, path in journals_in(run_folder).items()
        for event, _ in attempt_events(path, cursors.get(name))
    )
    if uncollected:
        raise RefusedError("it holds results that were not collected. Run collect first, or clean --force.")
    for copy, output, _ in changed_outputs(run_folder, outputs):
        if has_contents(copy, output):
            raise RefusedError(
                f"it holds results that were not collected, such as {shown_name(output.name)} in {copy}. "
                "Run collect first, or clean --force."
            )
    for path in journals_in(run_folder).values():
        for name in list_folder(f"{path}/attempts"):
            if not re.fullmatch(r"\d+-[0-9a-f]{8}(\.log)?", name):
                raise RefusedError(
                    f"cells wrote files beside {{out}} and not in it, such as {shown_name(name)}. "
                    f"Fetch them from {path}/attempts, or drop them with clean --force."
                )
    for copy in finished_copies(run_folder):
        if strays := ", ".join(map(shown_name, strays_of(copy)[:3])):
            raise RefusedError(
                f"cells wrote files that neither {{out}} nor outputs covers, such as {strays}. "
                f"Fetch them from {copy}, or drop them with clean --force."
            )
