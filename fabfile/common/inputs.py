"""Hashes data files, and chooses which of a project's files are too large for a run to keep."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, Optional

from . import nfs
from .files import list_folder, read_chunks, read_json, write_json
from .trees import expand, leads_back

if TYPE_CHECKING:
    from hashlib import _Hash

MOST_FOR_A_FILE = 10 * 10**6
MOST_IN_ALL = 25 * 10**6


def too_large(sizes: dict[str, int]) -> set[str]:
    """The files that a run knows only by their hashes.

    Files of one type below one top folder go together, so that many small images do not displace the code.
    """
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


def new_hash(data: bytes = b"") -> _Hash:
    """Begins a SHA-256. Importing hashlib takes 4 MB, and most agents and pools hash nothing."""
    import hashlib

    return hashlib.sha256(data)


def sha256_of(path: str) -> str:
    total = new_hash()
    for chunk in read_chunks(path):
        total.update(chunk)
    return total.hexdigest()


Hashes = dict[str, Optional[str]]

_MOST_NAMED = 1000
"""An entry with more files than this gets one hash for them all."""


def hashes_of(folder: str, inputs: list[str], cache_path: str) -> Hashes:
    known: dict[str, list[str]] = read_json(cache_path, {})
    fresh = {}

    def hash_of(name: str, is_one_of_few: bool) -> str:
        path = os.path.realpath(os.path.join(folder, os.path.expanduser(name)))
        # Asking an NFS server about each file of a large data set would take too long.
        info = nfs.fresh_stat(path) if is_one_of_few else os.stat(path)
        stamp = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
        if known.get(path, [""])[0] != stamp:
            known[path] = fresh[path] = [stamp, sha256_of(path)]
        return known[path][1]

    found: Hashes = {}
    for entry in inputs:
        names = sorted(_files(folder, entry))
        own = {name: hash_of(name, len(names) <= _MOST_NAMED) for name in names}
        if not own:
            found[entry] = None
        elif len(own) > _MOST_NAMED:
            found[entry] = new_hash(ascii(own).encode()).hexdigest()
        else:
            found.update(own)
    if fresh:
        write_json(cache_path, {path: each for path, each in known.items() if os.path.exists(path)})
    return found


def _files(folder: str, entry: str) -> Iterator[str]:
    """Yields an entry's files. Their names begin as the entry does, so they are alike in different homes."""
    top, slash, rest = entry.partition("/")
    if top.startswith("~"):
        base, shown, pattern = os.path.expanduser(top) + "/", top + slash, rest
    else:
        base, shown, pattern = "" if entry.startswith("/") else folder + "/", "", entry
    is_literal = nfs.exists(base + pattern)
    seen: set[str] = set()
    for match in [base + pattern] if is_literal else sorted(expand(base, pattern)):
        for path in _below(match, seen) if is_literal or not leads_back(match) else ():
            yield shown + path[len(base) :]


def _below(path: str, seen: set[str]) -> Iterator[str]:
    """Yields the files at or below `path`. Links are followed, since data is often on another disk."""
    if os.path.isfile(path):
        yield path
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in seen:
        seen.add(real)
        for name in sorted(list_folder(path)):
            if name not in ("__pycache__", ".DS_Store") and not leads_back(os.path.join(path, name)):
                yield from _below(os.path.join(path, name), seen)
