"""The large files in a run's copy of the code, which a node stores once for each content."""

from __future__ import annotations

from typing import Optional

from ..request import Request

Hashes = dict[str, Optional[str]]
"""SHA-256 by path."""


class FillLargeFiles(Request[Hashes]):
    """Adds files to a copy that has been begun. Where the node lacks that content, it takes the workdir's file.

    It returns the hashes of the files that came from the workdir and are not the wanted ones, with None for a
    missing file. A file whose wanted hash is None is taken as it is.
    """

    folder: str
    wanted: Hashes
    modes: dict[str, int]


class UnshareLargeFiles(Request[Hashes]):
    """Gives a copy its own large files again, before cells run in it. It answers as `FillLargeFiles` does."""

    folder: str


class ShareLargeFiles(Request[bool]):
    """Replaces the unchanged large files of each copy in `folder` with links, unless a pool still runs there."""

    folder: str


class HashInputs(Request[Hashes]):
    """Hashes files, folders and globs, which are relative to a copy. An entry that matches nothing has None."""

    folder: str
    inputs: list[str]
