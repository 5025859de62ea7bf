"""How much memory running cells use, each with all its processes."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping

from ...common import process_table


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


def own_bytes(pid: int, resident: int) -> int:
    """Pages that forked processes share count once among them, and mapped files not at all, as they never swap.

    It is `resident` where the system does not tell.
    """
    try:
        with open(f"/proc/{pid}/smaps_rollup", "rb") as file:
            fields = {words[0]: words[1] for words in map(bytes.split, file)}
    except (ProcessLookupError, FileNotFoundError):
        return 0 if os.path.exists("/proc/self/smaps_rollup") else resident
    except OSError:
        return resident
    return 1024 * (int(fields.get(b"Pss:", 0)) - int(fields.get(b"Pss_File:", 0)))


def resident_bytes(pids: Collection[int]) -> dict[int, int]:
    if not process_table.HAS_PROC:
        table = map(str.split, process_table.output_of("ps", "ax", "-o", "pid=,rss=").splitlines())
        pairs = [(int(row[0]), int(row[1])) for row in table if len(row) == 2 and "".join(row).isdigit()]
        return {pid: kibibytes * 1024 for pid, kibibytes in pairs if pid in pids}
    sizes = {}
    for pid in pids:
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{pid}/statm", "rb") as file:
            sizes[pid] = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return sizes
