"""How much room the removal of a folder would make."""

from __future__ import annotations

import contextlib
import os
import stat
from collections import Counter


def freeable_bytes(folder: str) -> int:
    """A file that also has a hard link outside the folder frees nothing. Symbolic links are not followed."""
    total = 0
    links_seen: Counter[int] = Counter()
    waiting = [folder]  # os.walk would overflow Python's stack in a very deep tree
    while waiting:
        with contextlib.suppress(OSError):
            for entry in list(os.scandir(waiting.pop())):
                with contextlib.suppress(OSError):
                    info = entry.stat(follow_symlinks=False)
                    links_seen[info.st_ino] += 1
                    if stat.S_ISDIR(info.st_mode):
                        waiting.append(entry.path)
                    if stat.S_ISDIR(info.st_mode) or links_seen[info.st_ino] == info.st_nlink:
                        total += info.st_blocks * 512
    return total
