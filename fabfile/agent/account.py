"""Turns the reservations on this machine into what is left for one pool or gang.

To reserve, hold `reservations.locked()` and `reservations.allocating()`, read `entries` and `elsewhere`, ask
`room_for`, and record the allocation's holding in your own entry before you let go of the locks.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Collection, Sequence
from typing import Any

from ..protocol.resources import Holding, NodeSize, Resources
from ..scheduling.allocate import Owner, Room, are_siblings
from .reservations import Entry, Reservations, busy_slots
from .session import Session, memory_size

_machine_memory = functools.lru_cache(maxsize=1)(memory_size)


def wish_for(request: Resources, since: float) -> list[Any]:
    """An entry's `wish`. Older versions read its first three items."""
    return [since, request.slots, request.gpus, request.memory]


def size_of(session: Session, slots: int, gpus: list[str]) -> NodeSize:
    """An entry's `node`."""
    return {**session.sharing, "slots": slots, "gpus": gpus}


def room_for(
    node: NodeSize,
    held: Sequence[Holding],
    others: Sequence[Entry],
    since: float,
    *,
    folder: str = "",
    without: Collection[str] = (),
    prefer: Collection[str] = (),
    limit: Resources | None = None,
) -> Room:
    """Wishes from before `since` come first. `folder` is any path in our workdir's .fabfleet/."""
    owners = [
        _owner(entry, node, folder, since)
        for entry in sorted(others, key=lambda entry: entry.get("wish") or [])
        if entry["held"] or entry.get("wish")
    ]
    me = Owner("", node, held)
    return Room(me, owners, _machine_memory(), without=without, prefer=prefer, limit=limit)


def _owner(entry: Entry, ours: NodeSize, folder: str, since: float) -> Owner:
    request = None
    if (wish := entry.get("wish")) and wish[0] < since:
        request = Resources(wish[1], wish[3] if len(wish) > 3 else 0, wish[2])
    alias = entry.get("elsewhere", "")
    if not alias or "node" in entry:
        return Owner(alias, entry.get("node", ours), entry["held"], request)
    # A pool of version 0.1 tells neither its node's size nor its inventory, and gives way to no other node.
    node = NodeSize(slots=busy_slots([entry]), gpus=[])
    if "inventory" in ours and _workdir(entry.get("folder", "")) == _workdir(folder):
        node["inventory"] = ours["inventory"]
    return Owner(alias, node, entry["held"])


def _workdir(path: str) -> str:
    return os.path.join(path, "").rpartition("/.fabfleet/")[0]


def is_sibling(entry: Entry, node: NodeSize, folder: str) -> bool:
    """Whether it works on another node of our own hosts.yaml."""
    return are_siblings(Owner("", node, []), _owner(entry, node, folder, 0))


def entries_in_the_way(session: Session, reservations: Reservations) -> list[Entry]:
    """The node's own entries, and those of other inventories on its machine. It takes the lock."""
    found = reservations.reap() + reservations.elsewhere()
    return [entry for entry in found if not is_sibling(entry, size_of(session, 0, []), session.state)]
