"""Which of a project's files are too large for a run to keep. Those are known by their hashes."""

from __future__ import annotations

import hashlib
import os
from collections import defaultdict

from .files import read_chunks

MOST_FOR_A_FILE = 10 * 10**6
MOST_IN_ALL = 25 * 10**6


def too_large(sizes: dict[str, int]) -> set[str]:
    """Files of one type below one top folder go together, so that many small images do not displace the code."""
    large = {path for path, size in sizes.items() if size > MOST_FOR_A_FILE}
    excess = sum(size for path, size in sizes.items() if path not in large) - MOST_IN_ALL
    if excess <= 0:
        return large
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path in sizes.keys() - large:
        groups[path.partition("/")[0] if "/" in path else "", os.path.splitext(path)[1]].append(path)
    weights = [(sum(sizes[path] for path in paths), group) for group, paths in groups.items()]
    for weight, group in sorted(weights, reverse=True):
        if excess > 0:
            large.update(groups[group])
            excess -= weight
    return large


def sha256_of(path: str) -> str:
    total = hashlib.sha256()
    for chunk in read_chunks(path):
        total.update(chunk)
    return total.hexdigest()
