"""Ends a node's cells before their time, for `drop`, `stop` and `drain --now`."""

from __future__ import annotations

import contextlib
import os
import signal
import time

from ...common import process_table, processes
from ...common.errors import RefusedError, StuckError
from ...protocol.journal import POOL_VERSION
from ...protocol.node import EvictCells
from ...protocol.request import handles
from ...protocol.sweep import DropCells, Stop
from ..reservations import Reservations, end_processes_of, entries_in_the_way, wake
from ..session import Session
from .checkpoints import run_folder_of
from .journal import FILE_NAME, Journal
from .peer_files import end_peer
from .queue import RunQueue, ending_seconds, wait_for_exit
from .recovery import note_dropped


@handles(DropCells)
def drop_cells(session: Session, folder: str, cells: list[int]) -> None:
    path = os.path.join(session.state, folder)
    if not os.path.exists(os.path.join(path, FILE_NAME)):
        return
    note_dropped(path, cells)
    cancel_cells(session, path, cells)


def cancel_cells(session: Session, path: str, cells: list[int] | None) -> None:
    """Cancels these cells, or all with None, and returns once those that were running have ended."""
    queue = RunQueue(session, path, None, {})
    journal = queue.journal
    with queue.reservations.locked():
        queue.refresh()
        here = [*journal.queued, *journal.held, *journal.running] if cells is None else journal.among(cells)
        journal.append_using_reserve([("cancel", here)] if here else [])
        for pool in queue.pools if here else ():
            wake(pool)
    deadline = time.monotonic() + ending_seconds(journal)
    while journal.cancelled.intersection(here):
        queue.require_responsive_pools()
        if time.monotonic() > deadline:
            raise RefusedError("its pool has yet to end the dropped cells")
        time.sleep(0.05)
        with queue.reservations.locked():
            queue.refresh()


@handles(Stop)
def stop(session: Session, folder: str, round: int) -> None:
    end_peer(os.path.join(session.state, folder), is_over=True)
    queue = RunQueue(session, os.path.join(session.state, folder), None, {})
    # A pool that was stopped by a signal may hold the lock, so it is told to end before that is taken.
    pools = queue.reservations.peek(queue.journal.folder)
    stopped = [pool["owner"][0] for pool in pools.values() if process_table.is_stopped(pool["owner"][0])]
    for number in (signal.SIGTERM, signal.SIGCONT):
        processes.send(stopped, number)
    try:
        with queue.reservations.locked():
            queue.refresh()
            with contextlib.suppress(OSError):
                queue.journal.append_using_reserve([("stop", round)])
    except StuckError:  # the stop cannot be recorded, but the cells need not go on
        for mark, pool in queue.reservations.peek(queue.journal.folder).items():
            processes.send([pool["owner"][0]], signal.SIGKILL)
            end_processes_of(pool, mark)
        raise
    if not queue.pools:
        return
    for signals in ((signal.SIGTERM, signal.SIGCONT), (signal.SIGKILL,)):
        alive = [pool["owner"][0] for pool in queue.pools if processes.is_alive(pool["owner"])]
        for number in signals:
            processes.send(alive, number)
        wait_for_exit(queue)
    with queue.reservations.locked():
        queue.refresh()


@handles(EvictCells)
def evict(session: Session) -> list[str]:
    """Ends a drained node's running cells. They are queued again, and a controller moves them.

    Slurm's and Dask's pools are left alone, since no other node could take a cell from their journals.
    """
    reservations = Reservations(session.alias)
    pools = [each for each in entries_in_the_way(session, reservations) if each["kind"] == "pool"]
    pools = [pool for pool in pools if pool["held"] and run_folder_of(pool["folder"]) == pool["folder"]]
    if any(pool.get("version") != POOL_VERSION for pool in pools):
        raise RefusedError(
            "it is drained, but cells of another fabfleet cannot be moved. Use stop and resume."
        )
    journals, runs = [Journal(pool["folder"], ordered=False) for pool in pools], []
    for pool, journal in zip(pools, journals):
        journal.catch_up()  # most of it, without the lock
        with reservations.locked():
            journal.catch_up()
            journal.append([("evict", list(journal.running))])
        wake(pool)
        runs += [os.path.basename(os.path.dirname(journal.folder))] * len(journal.evicted)
    deadline = time.monotonic() + max(map(ending_seconds, journals), default=0)
    for journal in journals:
        while journal.evicted:
            if time.monotonic() > deadline:
                raise RefusedError("it is drained, but its pool has yet to end the cells")
            time.sleep(0.05)
            journal.catch_up()
    return runs
