"""How much memory single processes use."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection

from ..common import process_table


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
