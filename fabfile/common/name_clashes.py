"""Finds paths that are different here, but one and the same on a disk that ignores case, as a Mac's does."""

from __future__ import annotations

import os
from collections.abc import Iterable

from .errors import RefusedError
from .files import remove_tree


def refuse_name_clashes(paths: Iterable[str], folder: str, whose: str) -> None:
    """`paths` include their folders. Two names that are alike are tried out in `folder`, which must exist."""
    seen: dict[str, str] = {}
    for path in paths:
        first = seen.setdefault(_folded(path), path)
        if first != path and _are_one(os.path.basename(first), os.path.basename(path), folder):
            raise RefusedError(
                f"{first} and {path} would overwrite each other, because the disk of {whose} "
                "does not tell such names apart. Rename one of them, or leave it out."
            )


def _folded(path: str) -> str:
    if path.isascii():
        return path.lower()
    import unicodedata

    return unicodedata.normalize("NFD", path.casefold())


def _are_one(first: str, second: str, folder: str) -> bool:
    if first == second:  # it is their folders that differ
        return False
    trial = os.path.join(folder, f".fabfleet-{os.urandom(4).hex()}")
    os.makedirs(os.path.join(trial, first))
    try:
        return os.path.exists(os.path.join(trial, second))
    finally:
        remove_tree(trial)
