"""Making a run's own copy of the code on a node."""

from __future__ import annotations

from typing import TypedDict

from ..request import Request


class SnapshotRecord(TypedDict):
    """Stored beside a copy, as FOLDER.json, once the copy is whole."""

    outputs: list[str]
    files: dict[str, int]
    """Modification times by path."""


class CopySnapshot(Request[bool]):
    """Copies the synced files, unless the copy exists. False if those files are not the ones that `digest` names."""

    folder: str
    """Below the workdir's .fabfleet/."""
    digest: str | None
    outputs: list[str]


class UnpackSnapshot(Request[None]):
    """Makes the copy from the gzipped tar stream that follows."""

    folder: str
    outputs: list[str]
