"""Answers the controller's requests about one run's queue on this node."""

from __future__ import annotations

import contextlib
import os
import time
from typing import Any

from ...common import children, processes
from ...common.errors import RefusedError, StuckError, describe
from ...common.files import free_bytes, read_tail
from ...protocol.journal import (
    HOLD_SECONDS,
    POOL_VERSION,
    Cursor,
    Event,
    RoundRequest,
    add_event,
    longest_grace,
    place_in_line,
    read_queued_cell,
    round_on_node,
)
from ...protocol.node import GPUS_IN_USE
from ...protocol.request import handles
from ...protocol.sweep import (
    Attach,
    BeginRound,
    Collect,
    Exchange,
    GetReady,
    KnownOutputs,
    QueueOrders,
    QueueReport,
    Settle,
    WorkLeft,
)
from ..availability import why_closed
from ..programs import Standby, program
from ..reservations import (
    Reservation,
    ReservationEntry,
    Reservations,
    busy_slots,
    require_responsive,
    wake,
)
from ..session import Session, core_count
from .checkpoints import remove_finished_copies
from .delivery import checked_offset, send_attempts, send_outputs
from .journal import DISK_FULL, FILE_NAME, ROOM_TO_START, Journal
from .passed import require_values
from .peer_files import Lease, end_peer, has_had_peer, peer_process
from .power_cut import repair_after_restart

_MOST_FALSE_STARTS = 5
_HELD_UP_SECONDS = 10
_SHARE_FOR_OUTPUTS = 0.02
"""The part of the time that may go into looking for changed outputs, while cells are queued."""
_LONGEST_DELAY = 10


class RunQueue:
    """One run's queue here. Hold the lock of `reservations` to refresh it, write its journal or start a pool."""

    def __init__(self, session: Session, folder: str, cursor: Cursor | None, outputs: KnownOutputs) -> None:
        session.make_state_folder()
        os.makedirs(os.path.join(folder, "attempts"), exist_ok=True)
        self.session = session
        self.reservations = Reservations(session.alias)
        repair_after_restart(folder, self.reservations)
        self.journal = journal = Journal(folder, ordered=False)
        journal.catch_up()
        self.touched = journal.touched = {*journal.queued, *journal.held, *journal.running}
        self.pools: list[ReservationEntry] = []
        """This run's pool at the last `refresh`, if it has one."""
        self.outdated: list[int] = []
        """The running cells of earlier rounds, as of the last report."""
        self.other_runs: list[ReservationEntry] = []
        self.false_starts = 0
        self.lease: Lease | None = None
        """The controller's lease, if one is attached and the run has a peer here."""
        self._delivered = checked_offset(journal.fd, cursor)
        self._outputs = outputs
        self._deliver_at = 0.0
        self._is_blocked = False
        self._held_up_until = 0.0

    def refresh(self) -> None:
        """Reads what has happened meanwhile. The cells that a dead pool was running are queued again."""
        entries = list(filter(self.reservations.is_own, self.reservations.entries()))
        self.journal.catch_up()
        self.pools = [entry for entry in entries if entry.get("folder") == self.journal.folder]
        self.other_runs = [entry for entry in entries if entry not in self.pools]
        if not self.pools:
            with contextlib.suppress(OSError):
                self.journal.lose_running()

    def require_responsive_pools(self) -> None:
        for pool in self.pools:
            require_responsive(pool, self.session.timeout)

    def frozen_neighbour(self) -> str | None:
        """Names another run's frozen pool, from when our cells wait in vain until it thaws or ends."""
        requests = filter(None, (pool.get("wish") for pool in self.pools))
        waits = any(time.time() - request[0] > self.session.timeout for request in requests)
        if self._is_blocked or (waits and not self.journal.running):
            try:
                for other in self.other_runs:
                    if other["kind"] == "pool" and (other["held"] or other.get("wish")):
                        require_responsive(other, self.session.timeout)
            except StuckError as error:
                self._is_blocked = True
                return f"another run holds its slots, and {error}"
        self._is_blocked = False
        return None

    def start_pool(self) -> None:
        folder = self.journal.folder
        log = os.path.join(folder, "pool.log")
        if free_bytes(folder) < ROOM_TO_START:
            raise RefusedError(DISK_FULL)
        if self.journal.rounds:
            require_values(self.journal.latest_round)
        if self.false_starts >= _MOST_FALSE_STARTS:
            last_lines = read_tail(log, 2000).decode(errors="replace").splitlines()[-1:]
            raise RefusedError(f"its pool ends as soon as it starts: {''.join(last_lines)} (see {log})")
        self.false_starts += 1
        self.journal.make_reserve()
        mark = processes.new_mark()
        arguments, standby = [folder, self.session.alias, mark], self.session.kept.pop("standby", None)
        pool = standby and standby.run(arguments, log)
        pool = pool or children.detach(program("sweep.pool", *arguments), log)
        Reservation(self.reservations, mark, pool.pid, "pool", folder=folder, version=POOL_VERSION).close()

    def deliver(self, all_outputs: bool = False) -> None:
        """Sends what has finished. Outputs go first, so that a cell's row never comes before its files."""
        journal = self.journal
        if all_outputs or journal.end > self._delivered:
            looked = send_outputs(self.session.wire, journal.folder, self._outputs)
            self._deliver_at = time.monotonic() + min(_LONGEST_DELAY, looked / _SHARE_FOR_OUTPUTS)
            send_attempts(self.session.wire, "", journal.folder, journal.fd, self._delivered, journal.end)
            self._delivered = journal.end

    @property
    def may_delay(self) -> bool:
        """Whether news can wait. Any cell may have changed any output, so a delivery must look at them all."""
        return bool(self.journal.queued) and time.monotonic() < self._deliver_at

    def _slots_of_others(self) -> int:
        """How many slots this run cannot use. Free ones count too while its cells cannot start on them.

        That lasts a while after the cells have moved away, or two such nodes would pass them to and fro.
        """
        now = time.monotonic()
        if any(pool.get("held_up") for pool in self.pools):
            self._held_up_until = now + _HELD_UP_SECONDS
        elif self.journal.queued:
            self._held_up_until = 0
        if now < self._held_up_until:
            return max(0, self.journal.latest_round["slots"] - busy_slots(self.pools))
        return busy_slots(self.other_runs) + sum(wish[1] for wish in self._wishes_ahead())

    def _gpus_of_others(self) -> float:
        held = (holding for other in self.other_runs for holding in other["held"] if holding.get("slots"))
        in_use = sum(len(holding.get("gpus", ())) * holding.get("gpu_share", 1) for holding in held)
        return float(in_use + sum(wish[2] for wish in self._wishes_ahead()))

    def _wishes_ahead(self) -> list[list[Any]]:
        """What other runs wait for here, and will get before this one."""
        files = self.journal.latest_round["configs"] if self.journal.rounds else ()
        since = next((wish[0] for pool in self.pools if (wish := pool.get("wish"))), place_in_line(files))
        return [wish for other in self.other_runs if (wish := other.get("wish")) and wish[0] < since]

    def changes(self, round: int, trouble: str | None, *, later: bool = False) -> QueueReport:
        """The present state of every cell that has changed. With `later` they are kept for the next call."""
        journal, now = self.journal, time.time()
        cells = [] if later else sorted(self.touched)
        if cells:
            self.touched.clear()
        running = [cell for cell in cells if cell in journal.running]
        waiting = {cell for cell in cells if cell in journal.queued or cell in journal.held}
        self.outdated = journal.outdated(round)
        waits = (pool.get("waiting") or "" for pool in self.pools)
        closed = why_closed(
            self.reservations,
            journal.latest_round if journal.rounds and not self.session.sharing else self.session.sharing,
            journal.folder,
        )
        report: QueueReport = {
            "queued": [cell for cell in cells if cell in journal.queued],
            "held": [cell for cell in cells if cell in journal.held],
            "running": [(cell, max(0, now - journal.running[cell].time)) for cell in running],
            "gone": [cell for cell in cells if cell not in waiting and cell not in journal.running],
            "stopped": journal.stopped_round >= round,
            "outdated": self.outdated,
            "others": self._slots_of_others(),
            "others_gpus": self._gpus_of_others(),
            "closed": closed,
            "gpus_in_use": next((why for why in waits if why.startswith(GPUS_IN_USE)), None),
            "trouble": trouble,
            "rebalanced_at": self.lease.renew() if self.lease else 0,
        }
        if scores := journal.scores[round].news_for("the caller"):
            report["scores"] = scores
        return report


def _attached(session: Session) -> RunQueue:
    queue: RunQueue = session.kept["queue"]
    return queue


@handles(GetReady)
def get_ready(session: Session) -> None:
    with contextlib.suppress(OSError):  # the pool's usual start will say what is wrong
        session.kept["standby"] = Standby("sweep.pool", session.workdir, session.alias)


@handles(Attach)
def attach(session: Session, folder: str, round: int, cursor: Cursor | None, outputs: KnownOutputs) -> bool:
    """Opens the queue, and holds the cells of earlier rounds, which the controller is about to replace."""
    path, lease = os.path.join(session.state, folder), None
    if has_had_peer(path):
        end_peer(path, is_over=True, below_round=round)
        lease = Lease(path)
    queue = session.kept["queue"] = RunQueue(session, path, cursor, outputs)
    journal, queue.lease = queue.journal, lease
    if lease and round not in journal.rounds:
        remove_finished_copies(path)
    with queue.reservations.locked(), contextlib.suppress(OSError):
        queue.refresh()
        _hold_earlier_rounds(journal, round)
        if journal.has_work and round not in journal.rounds:
            journal.append([("expect", round, processes.identify(os.getpid()))])
    queue.require_responsive_pools()
    return round in journal.rounds


def _hold_earlier_rounds(journal: Journal, round: int) -> None:
    if min(journal.rounds, default=round) < round:
        stale = [cell for cell, at in journal.queued.items() if journal.cell_at(at).round < round]
        journal.append([("hold", stale, time.time() + HOLD_SECONDS)] if stale else [])


@handles(BeginRound)
def begin_round(session: Session, settings: RoundRequest) -> None:
    queue = _attached(session)
    journal = queue.journal
    whole = round_on_node(settings, session.state, core_count(), session.env, session.values)
    whole = {**whole, **session.sharing}
    with queue.reservations.locked():
        queue.refresh()
        _hold_earlier_rounds(journal, whole["round"])  # the first hold lapses during a long sync or setup
        is_old = any(pool.get("version") != POOL_VERSION for pool in queue.pools)
        if is_old and whole["round"] not in journal.rounds:
            raise RefusedError(
                "another version of fabfleet is still at work on this run there. "
                "Wait for that to end, or use stop, and then resume."
            )
        events: list[Event] = [] if journal.rounds.get(whole["round"]) == whole else [("round", whole)]
        journal.append(events)
        for pool in queue.pools if events else ():
            wake(pool)


@handles(Exchange)
def exchange(session: Session, round: int, orders: QueueOrders) -> QueueReport:
    queue = _attached(session)
    trouble = carry_out(queue, round, orders)
    later = queue.may_delay and not (trouble or any(orders.values()) or queue.journal.stopped_round >= round)
    if not later:
        queue.deliver()
    queue.require_responsive_pools()
    return queue.changes(round, trouble or queue.frozen_neighbour(), later=later)


def carry_out(queue: RunQueue, round: int, orders: QueueOrders) -> str | None:
    """Writes the orders to the journal, and starts a pool if one is needed. Returns why no cell can run, if so."""
    journal = queue.journal
    children.reap()
    trouble = None
    with queue.reservations.locked():
        seen = journal.end
        queue.refresh()
        if journal.end > seen:
            queue.false_starts = 0
        # A pool that has run out of room stays away until there is some.
        if not queue.pools and free_bytes(journal.folder) < ROOM_TO_START:
            trouble = DISK_FULL
        trouble = journal.refusals.get(round, trouble)
        events = _events_for(queue, orders, accepts_cells=journal.stopped_round < round and not trouble)
        if scores := list(filter(journal.scores[round].lacks, orders.get("scores", ()))):
            events.insert(0, ("scores", round, scores))
        try:
            journal.append_using_reserve(events)
            if journal.has_work and not journal.is_refused and not queue.pools:
                queue.start_pool()
        except (OSError, RefusedError) as error:
            trouble = describe(error)
        for pool in queue.pools if events else ():
            wake(pool)
    return trouble


def _events_for(queue: RunQueue, orders: QueueOrders, *, accepts_cells: bool) -> list[Event]:
    """The journal's events for the orders. Every cell that they name is in the next report, whatever happens."""
    journal = queue.journal
    offered = [read_queued_cell(fields) for fields in orders["add"]]
    queue.touched.update(orders["drop"], orders["cancel"], orders["hold"], (each.cell for each in offered))
    events: list[Event] = []
    if orders["drop"]:
        events.append(("drop", orders["drop"]))
    if cancels := [cell for cell in orders["cancel"] if cell not in journal.cancelled]:
        events.append(("cancel", cancels))
    if orders["hold"]:
        events.append(("hold", orders["hold"], time.time() + HOLD_SECONDS))
    for each in offered if accepts_cells else ():
        if each.cell in journal.running:
            events += [("renew", each)] if each.cell in queue.outdated else []
        elif each.cell not in queue.outdated or journal.among([each.cell]):  # otherwise it has ended since
            events.append(add_event(each))
    return events


@handles(Settle)
def settle(session: Session) -> WorkLeft:
    queue = _attached(session)
    journal = queue.journal
    if trial := session.kept.pop("link trial", None):
        trial.close()
    if queue.lease:
        end_peer(journal.folder, is_over=True)
    has_peer = peer_process(journal.folder) is not None  # it may yet bring cells here
    with queue.reservations.locked():
        queue.refresh()
    if not journal.has_work or (journal.is_refused and not journal.running):
        wait_for_exit(queue)
    queue.deliver(all_outputs=True)
    has_work, has_pool = journal.has_work or has_peer, bool(queue.pools) or has_peer
    return {"running": len(journal.running), "has_work": has_work, "has_pool": has_pool}


def ending_seconds(journal: Journal) -> float:
    """How long a pool may need to end its cells."""
    files = (file for settings in journal.rounds.values() for file in settings["configs"])
    return longest_grace(files) + processes.GRACE + 20


def wait_for_exit(queue: RunQueue) -> None:
    deadline = time.monotonic() + ending_seconds(queue.journal)
    while any(processes.is_alive(pool["owner"]) for pool in queue.pools) and time.monotonic() < deadline:
        time.sleep(0.005)


@handles(Collect)
def collect(session: Session, folder: str, cursor: Cursor | None, outputs: KnownOutputs) -> WorkLeft:
    path = os.path.join(session.state, folder)
    if not os.path.exists(os.path.join(path, FILE_NAME)):
        return {"running": 0, "has_work": False, "has_pool": False}
    session.kept["queue"] = RunQueue(session, path, cursor, outputs)
    return settle(session)
