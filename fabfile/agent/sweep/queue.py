"""The controller's dealings with one run's queue on this node."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

from ...common import processes
from ...common.errors import RefusedError, describe
from ...common.files import free_bytes, read_tail, replace_file
from ..deploy.mirror import make_state_folder
from ..programs import program
from ..reservations import Reservation, Reservations, busy_slots, wake
from ..session import Session, core_count
from .attempt import DISK_FULL
from .delivery import checked_offset, send_attempts, send_outputs
from .journal import FILE_NAME, Journal
from .pool import BALLAST, BALLAST_BYTES, ROOM_TO_START, append_with_ballast

HOLD_SECONDS = 30
"""How long cells that are being handed over wait for a controller that may have died."""
_MOST_FALSE_STARTS = 5


class RunQueue:
    def __init__(
        self, session: Session, folder: str, cursor: list[int] | None, outputs: dict[str, str]
    ) -> None:
        make_state_folder(session)
        os.makedirs(os.path.join(folder, "attempts"), exist_ok=True)
        self.session = session
        self.ledger = Reservations(session.alias)
        self.journal = Journal(folder)
        self.journal.catch_up()
        self.touched = self.journal.touched = {
            *self.journal.queued,
            *self.journal.held,
            *self.journal.running,
        }
        self.delivered = checked_offset(self.journal.fd, cursor)
        self.outputs = outputs
        self.false_starts = 0

    def look(self) -> tuple[dict[str, Any] | None, list[dict[str, Any]]]:
        """Our pool's entry and the others', under the lock. What a dead pool was running is queued again."""
        entries = self.ledger.entries()
        self.journal.catch_up()
        pool = next((entry for entry in entries if entry.get("folder") == self.journal.folder), None)
        if pool is None:
            with contextlib.suppress(OSError):
                self.journal.lose_running("its pool was killed, or the node restarted")
        return pool, [entry for entry in entries if entry is not pool]

    def start_pool(self) -> None:
        folder = self.journal.folder
        log = os.path.join(folder, "pool.log")
        if free_bytes(folder) < ROOM_TO_START:
            raise RefusedError(DISK_FULL)
        if self.false_starts >= _MOST_FALSE_STARTS:
            last_lines = read_tail(log, 2000).decode(errors="replace").splitlines()[-1:]
            raise RefusedError(f"its pool ends as soon as it starts: {''.join(last_lines)} (see {log})")
        self.false_starts += 1
        if not os.path.exists(os.path.join(folder, BALLAST)):
            replace_file(os.path.join(folder, BALLAST), [os.urandom(BALLAST_BYTES)])
        mark = processes.new_mark()
        pid = processes.detach(program("sweep.pool", folder, self.session.alias, mark), log)
        Reservation(self.ledger, mark, pid, "pool", folder=folder).close()

    def deliver(self, all_outputs: bool = False) -> None:
        """Outputs go first, so that a cell's row never comes before its files."""
        journal = self.journal
        if all_outputs or journal.end > self.delivered:
            send_outputs(self.session.wire, journal.folder, self.outputs)
            send_attempts(self.session.wire, "", journal.folder, journal.fd, self.delivered, journal.end)
            self.delivered = journal.end

    def changes(self, round: int) -> dict[str, Any]:
        """The present state of every cell that has changed since the last call."""
        journal, now = self.journal, time.time()
        cells = sorted(self.touched)
        self.touched.clear()
        running = [cell for cell in cells if cell in journal.running]
        waiting = {cell for cell in cells if cell in journal.queued or cell in journal.held}
        return {
            "queued": [cell for cell in cells if cell in journal.queued],
            "held": [cell for cell in cells if cell in journal.held],
            "running": [[cell, max(0, now - journal.running[cell].time)] for cell in running],
            "gone": [cell for cell in cells if cell not in waiting and cell not in journal.running],
            "stopped": journal.stopped_round >= round,
        }


def attach(
    session: Session, folder: str, round: int, cursor: list[int] | None, outputs: dict[str, str]
) -> bool:
    """Whether the node is ready for this round. Tickets of earlier ones are held, to be replaced."""
    desk = session.kept["desk"] = RunQueue(session, os.path.join(session.state, folder), cursor, outputs)
    journal = desk.journal
    with desk.ledger.locked(), contextlib.suppress(OSError):
        desk.look()
        if min(journal.rounds, default=round) < round:
            stale = [cell for cell, at in journal.queued.items() if journal.ticket(at).round < round]
            journal.append([["hold", stale, time.time() + HOLD_SECONDS]] if stale else [])
    return round in journal.rounds


def begin_round(session: Session, settings: dict[str, Any]) -> None:
    desk: RunQueue = session.kept["desk"]
    code = os.path.join(session.state, settings["code"])
    settings = {**settings, "code": code, "cores": core_count(), "env": session.env, "values": session.values}
    with desk.ledger.locked():
        desk.journal.catch_up()
        if desk.journal.rounds.get(settings["round"]) != settings:
            desk.journal.append([["round", settings]])


def exchange(session: Session, round: int, orders: dict[str, list[Any]]) -> dict[str, Any]:
    """Carries out the orders, sees to it that a pool runs, and sends what has finished."""
    desk: RunQueue = session.kept["desk"]
    journal = desk.journal
    _reap_children()
    trouble = None
    with desk.ledger.locked():
        seen = journal.end
        pool, others = desk.look()
        if journal.end > seen:
            desk.false_starts = 0
        # A pool that has run out of room stays away until there is some.
        if pool is None and free_bytes(journal.folder) < ROOM_TO_START:
            trouble = DISK_FULL
        tickets = orders["add"] if journal.stopped_round < round and not trouble else []
        cancels = [cell for cell in orders["cancel"] if cell not in journal.cancelled]
        events: list[list[Any]] = [
            event for event in (["drop", orders["drop"]], ["cancel", cancels]) if event[1]
        ]
        events += [["hold", orders["hold"], time.time() + HOLD_SECONDS]] if orders["hold"] else []
        events += [["add", *ticket] for ticket in tickets if ticket[0] not in journal.running]
        desk.touched.update(orders["drop"], orders["cancel"], orders["hold"], (t[0] for t in orders["add"]))
        try:
            append_with_ballast(journal, events)
            if pool is None and journal.has_work:
                desk.start_pool()
        except OSError as error:
            trouble = describe(error)
        except RefusedError as error:
            trouble = str(error)
        if pool and events:
            wake(pool)
    desk.deliver()
    return {**desk.changes(round), "others": busy_slots(others), "trouble": trouble}


def _reap_children() -> None:
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def settle(session: Session) -> dict[str, Any]:
    """Sends all that has finished. If no cell is left, first waits for the pool to go."""
    desk: RunQueue = session.kept["desk"]
    journal = desk.journal
    with desk.ledger.locked():
        pool, _ = desk.look()
    if pool and not journal.has_work:
        _wait_for(pool["owner"])
    desk.deliver(all_outputs=True)
    return {"running": len(journal.running), "has_work": journal.has_work, "has_pool": pool is not None}


def _wait_for(pool: list[Any]) -> None:
    deadline = time.monotonic() + processes.GRACE + 20
    while processes.is_alive(pool) and time.monotonic() < deadline:
        time.sleep(0.005)


def collect(
    session: Session, folder: str, cursor: list[int] | None, outputs: dict[str, str]
) -> dict[str, Any]:
    path = os.path.join(session.state, folder)
    if not os.path.exists(os.path.join(path, FILE_NAME)):
        return {"running": 0, "has_work": False, "has_pool": False}
    session.kept["desk"] = RunQueue(session, path, cursor, outputs)
    return settle(session)


def stop(session: Session, folder: str, round: int) -> None:
    """Returns once the pool and its cells have gone. Orders that are still on their way will be refused."""
    desk = RunQueue(session, os.path.join(session.state, folder), None, {})
    with desk.ledger.locked():
        pool, _ = desk.look()
        with contextlib.suppress(OSError):
            append_with_ballast(desk.journal, [["stop", round]])
    if pool:
        for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
            for number in signals if processes.is_alive(pool["owner"]) else ():
                processes.send([pool["owner"][0]], number)
            _wait_for(pool["owner"])
        with desk.ledger.locked():
            desk.look()
