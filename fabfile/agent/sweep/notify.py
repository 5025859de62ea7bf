"""Runs a sweep's `notify` on a node, if the round ends or has trouble while no controller is attached."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Iterable, Mapping, Set

from ...common import children, locks, processes
from ...common.environment import extended, fill_command
from ...common.errors import describe
from ...common.files import list_folder, read_json, write_json
from ...protocol.journal import DONE, RoundSettings
from ...protocol.request import handles
from ...protocol.sweep import TIMEOUT, VARIABLE, ClaimNotice, KeepNotice, Notice, names_in
from ...protocol.trouble import ClaimTrouble, Trouble
from ..programs import program
from ..session import Session
from .journal import Journal
from .peer_files import PROCESS, peer_file
from .status import attempt_events, journals_in

NOTICE_FILE = "notify.json"
_LOCK_FILE = "notify.lock"
_CONTROLLER = "(controller)"
_CONTROLLER_SECONDS = 60
"""How long an attached controller has to claim `notify`. A sleeping laptop's login lingers for hours."""
_LEAVING_SECONDS = 5
"""How long a controller that has just left may take to come back and claim the last trouble that it saw."""


@handles(KeepNotice)
def keep(session: Session, folder: str, notice: Notice) -> None:
    run_folder = os.path.join(session.state, folder)
    # A node with a full disk must still hand over its results. The controller then runs the command.
    with contextlib.suppress(OSError):
        os.makedirs(run_folder, exist_ok=True)
        write_json(f"{run_folder}/{NOTICE_FILE}", notice)
    with contextlib.suppress(OSError):
        locks.hold_until_exit(f"{run_folder}/{_LOCK_FILE}")


@handles(ClaimNotice)
def claim(session: Session, folder: str, round: int, has_run: bool) -> str | None:
    run_folder = os.path.join(session.state, folder)
    # A rebuilt folder lacks a last round that had no cells, although that one has announced the end.
    ends = (re.fullmatch(r"notified-(\d+)\.run", name) for name in list_folder(run_folder))
    round = max([round, *(int(end[1]) for end in ends if end)])
    return _claim_for_controller(_claim_path(run_folder, round), has_run)


@handles(ClaimTrouble)
def claim_trouble(session: Session, folder: str, round: int, kind: str, has_run: bool) -> str | None:
    return _claim_for_controller(_claim_path(os.path.join(session.state, folder), round, kind), has_run)


def _claim_for_controller(path: str, has_run: bool) -> str | None:
    try:
        os.symlink(_CONTROLLER, path)
    except FileNotFoundError:
        return None
    except FileExistsError:
        pass
    if (owner := os.readlink(path)) != _CONTROLLER:
        return owner
    if has_run:  # A controller's own note of this is lost with its results/, and a second computer has none.
        with contextlib.suppress(FileExistsError):
            os.symlink(_CONTROLLER, f"{path}.run")
    return "an earlier controller" if os.path.lexists(f"{path}.run") else None


def _claim_path(run_folder: str, round: int, kind: str = "") -> str:
    """The link that says who runs `notify`. Unlike a file, it is made along with its content, on NFS too."""
    return f"{run_folder}/notified-{round}{'-' * bool(kind)}{kind}"


def kinds_told(run_folder: str, round: int) -> set[str]:
    """The kinds of trouble that are known here to have been claimed."""
    claims = (re.fullmatch(rf"notified-{round}-(\w+)", name) for name in list_folder(run_folder))
    return {claim[1] for claim in claims if claim}


def note_told(run_folder: str, round: int, kinds: Iterable[str]) -> None:
    """Keeps what a balancer has told, so that neither the next balancer nor a controller tells it again."""
    for kind in filter(str.isidentifier, kinds):
        with contextlib.suppress(OSError):
            os.symlink("a node", _claim_path(run_folder, round, kind))


def _notice(run_folder: str, round: int) -> Notice | None:
    notice: Notice | None = read_json(f"{run_folder}/{NOTICE_FILE}")
    return notice if notice and notice["round"] == round else None


def events_in(run_folder: str, round: int) -> set[str]:
    """The events besides the end that the round's `notify_on` names."""
    notice = _notice(run_folder, round)
    return set(notice.get("on_trouble", ())) if notice else set()


def is_left_to_peers(run_folder: str, round: int) -> bool:
    return bool(read_json(peer_file(run_folder, PROCESS), {}).get("round") == round)


def announce_trouble(
    run_folder: str,
    round: int,
    trouble: Trouble,
    ok: Set[int],
    failed: Set[int],
    halted: Set[int],
    *,
    defers: bool,
) -> list[children.Child]:
    """Starts `notify` in the background. If it `defers`, an attached controller or a balancer goes first."""
    if not (notice := _notice(run_folder, round)):
        return []
    values = {
        **_counts(notice, ok, failed, halted),
        "state": "running",
        "event": trouble.event,
        "cause": trouble.cause,
    }
    return [_start(run_folder, round, trouble.kind, values, defers and _is_attached(run_folder))]


def _start(
    run_folder: str, round: int, kind: str, values: Mapping[str, object], defers: bool
) -> children.Child:
    given = json.dumps([round, kind, {name: str(value) for name, value in values.items()}, defers])
    return children.detach(program("sweep.notify", run_folder, given), f"{run_folder}/notify.log")


def announce_end(
    run_folder: str, round: int, ok: Set[int], failed: Set[int], halted: Set[int]
) -> children.Child | None:
    """Starts `notify` in the background. Only the one process that sees the whole round end calls this."""
    notice = _notice(run_folder, round)
    if not notice or not notice["commands"] or os.path.lexists(_claim_path(run_folder, round)):
        return None
    counts = _counts(notice, ok, failed, halted)
    counts["dropped"] += len(set(notice["open"]) - ok - failed)
    return _start(run_folder, round, "", {**counts, "state": "finished", "event": "end", "cause": ""}, True)


def announce_if_alone(run_folder: str, *, wait: bool) -> None:
    """Runs `notify` if an ended pool was the round's last. A Slurm task must `wait`, or Slurm would end it."""
    notice: Notice | None = read_json(f"{run_folder}/{NOTICE_FILE}")
    if not notice or not notice["is_alone"]:
        return
    round, ok, failed, halted = notice["round"], set(), set(), set()
    # Slurm starts the last task last, so while any is left this usually ends at the first journal.
    for folder in sorted(journals_in(run_folder).values(), key=lambda path: (len(path), path), reverse=True):
        with contextlib.closing(Journal(folder, writable=False)) as journal:
            journal.catch_up()
            if journal.has_work and round in journal.rounds:
                return
        for event, _ in attempt_events(folder, 0):
            if event[0] == "end" and event[1]["status"] in DONE:
                ok.add(event[1]["cell"])
                halted.update([event[1]["cell"]] if event[1]["status"] == "halted" else [])
            elif event[0] == "end" and not event[1]["again"] and event[1]["round"] >= round:
                failed.add(event[1]["cell"])
    if set(notice["open"]) - ok - failed - _dropped(run_folder):
        return
    if (command := announce_end(run_folder, round, ok, failed, halted)) and wait:
        command.wait()


def _dropped(run_folder: str) -> set[int]:
    return set(read_json(f"{run_folder}/description.json", {}).get("dropped", ()))


def _counts(notice: Notice, ok: Set[int], failed: Set[int], halted: Set[int]) -> dict[str, int]:
    """`ok` includes the cells that were `halted`."""
    cells = set(notice["open"])
    return {
        "total": notice["total"],
        "ok": notice["ok"] + len((cells & ok) - halted),
        "halted": notice.get("halted", 0) + len(cells & ok & halted),
        "failed": notice["failed"] + len((cells & failed) - ok),
        "dropped": notice["dropped"],
    }


def _is_attached(run_folder: str) -> bool:
    return locks.has_holder(f"{run_folder}/{_LOCK_FILE}")


def _settings(run_folder: str, round: int) -> RoundSettings | None:
    for folder in journals_in(run_folder).values():
        with contextlib.closing(Journal(folder, writable=False)) as journal:
            journal.catch_up()
            if round in journal.rounds:
                return journal.rounds[round]
    return None


def _has_controller_seen_the_end(run_folder: str, round: int) -> bool:
    path = _claim_path(run_folder, round)
    return os.path.lexists(path) and os.readlink(path) == _CONTROLLER


def _wait_for_controller(run_folder: str, claim_path: str, after_leaving: float) -> None:
    deadline, until = time.monotonic() + _CONTROLLER_SECONDS, time.monotonic() + after_leaving
    while time.monotonic() < deadline and not os.path.lexists(claim_path):
        if _is_attached(run_folder):
            until = time.monotonic() + after_leaving
        elif time.monotonic() >= until:
            return
        time.sleep(0.1)


def main() -> None:
    run_folder, (round, kind, given, defers) = sys.argv[1], json.loads(sys.argv[2])
    path = _claim_path(run_folder, round, kind)
    if defers:
        _wait_for_controller(run_folder, path, _LEAVING_SECONDS if kind else 0)
        if kind and (is_left_to_peers(run_folder, round) or _has_controller_seen_the_end(run_folder, round)):
            return
    if not (notice := _notice(run_folder, round)) or not (settings := _settings(run_folder, round)):
        return
    passed = json.loads(os.environ.pop(VARIABLE, "{}"))
    if set(names_in(settings["configs"])) - passed.keys():
        return  # the controller has them, and runs it at the next contact
    try:
        os.symlink(settings["values"].get("node", "a node"), path)
    except FileExistsError:
        return
    values = {**settings["values"], **given, "run": notice["run"]}
    mark = processes.new_mark()
    env = extended({**os.environ, **passed, mark: ""}, settings["env"])
    for command in notice["on_trouble"][given["event"]] if kind else notice["commands"]:
        try:
            child = children.spawn(fill_command(command, values), env, settings["code"], 1, 2)
        except OSError as error:
            print(f"fabfleet: cannot start notify: {describe(error)}", flush=True)
            continue
        code = child.wait(TIMEOUT)
        processes.end_family([child.pid], mark)
        print(
            f"fabfleet: notify ended with status {code}" if code is not None else "fabfleet: notify timed out"
        )
