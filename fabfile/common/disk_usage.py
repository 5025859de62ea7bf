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
    for parent, folders, files in os.walk(folder):
        for name in (*folders, *files):
            with contextlib.suppress(OSError):
                info = os.lstat(os.path.join(parent, name))
                links_seen[info.st_ino] += 1
                if stat.S_ISDIR(info.st_mode) or links_seen[info.st_ino] == info.st_nlink:
                    total += info.st_blocks * 512
    return total
