"""How much memory running cells use, each with all its processes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Mapping

from ...common import process_table
from ..process_memory import resident_bytes


def memory_by_attempt(leaders: Mapping[int, str], pools: Collection[int]) -> dict[str, float]:
    """In MB. `leaders` has each attempt's id by its first process. It is empty if the system does not answer."""
    owners = processes_by_attempt(leaders, pools)
    totals: dict[str, int] = {}
    for pid, size in resident_bytes(owners).items():
        totals[owners[pid]] = totals.get(owners[pid], 0) + size
    return {attempt: round(size / 1e6, 1) for attempt, size in totals.items()}


def processes_by_attempt(leaders: Mapping[int, str], pools: Collection[int]) -> dict[int, str]:
    """The attempt that each process belongs to."""
    try:
        rows = {row.pid: row for row in process_table.rows(None)}
    except process_table.NoAnswerError:
        return {}
    owners: dict[int, str] = {}
    offspring: dict[int, list[int]] = {}
    for row in rows.values():
        offspring.setdefault(row.parent, []).append(row.pid)
        attempt = leaders.get(row.pid) or leaders.get(row.group) or leaders.get(row.session)
        if not attempt and row.parent in pools:
            attempt = _marked(row.pid, leaders.values())
        if attempt:
            owners[row.pid] = attempt
    unvisited = list(owners)
    while unvisited:
        parent = unvisited.pop()
        children = [pid for pid in offspring.get(parent, ()) if pid not in owners]
        owners.update(dict.fromkeys(children, owners[parent]))
        unvisited += children
    return owners


def _marked(pid: int, attempts: Collection[str]) -> str:
    """The attempt of a daemon that the pool has adopted. Its mark's value names it."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        environment = file.read()
        return next((each for each in attempts if f"={each}\0".encode() in environment), "")
    return ""
