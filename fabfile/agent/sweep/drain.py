"""Drains a node, or lets it start cells again."""

from __future__ import annotations

from ...protocol.request import handles
from ...protocol.sweep.drain import SetDrained
from ...protocol.sweep.versions import POOL_VERSION
from ..account import entries_in_the_way
from ..availability import set_drained
from ..reservations import Reservations, busy_slots, wake
from ..session import Session
from .pool import version_of
from .queue import RunQueue


@handles(SetDrained)
def drain(session: Session, drained: bool) -> int:
    reservations = Reservations(session.alias)
    with reservations.locked(), reservations.allocating():
        set_drained(reservations, session.sharing, drained)
    entries = entries_in_the_way(session, reservations)
    for pool in (entry for entry in entries if entry["kind"] == "pool"):
        if drained and version_of(pool) < POOL_VERSION and "elsewhere" not in pool:
            _replace_pool(RunQueue(session, pool["folder"], None, {}))
        wake(pool)
    return busy_slots(entries)


def _replace_pool(queue: RunQueue) -> None:
    """An older pool knows nothing of draining, so today's takes over its waiting cells."""
    journal = queue.journal
    with queue.reservations.locked():
        queue.refresh()
        if not queue.has_pool_from(POOL_VERSION):
            queue.start_pool()
        journal.append(queue.for_pools_from(POOL_VERSION, [], [*journal.queued, *journal.held]))
    journal.close()
