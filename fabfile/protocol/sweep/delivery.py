"""The frames in which finished attempts and output files travel to the controller."""

from __future__ import annotations

from typing import Literal, Optional, Union

from ...common.trees import shown_name
from ..request import StreamingRequest
from .journal import AttemptRecord, Cursor, add_note

LOG_NAME = "fabfleet.log"

KnownOutputs = dict[str, str]
"""The signatures of the output files that the controller has, by "copy/path"."""
BundleListing = dict[str, list[tuple[str, int, int]]]
"""By attempt, the name, mode and size of each file."""

Folder = tuple[Literal["folder"], str]
Link = tuple[Literal["link"], str, str]
"""A path and its target."""
File = tuple[Literal["file"], str, int]
"""A path and its mode. Frames of bytes follow, and the last of them is empty."""
Output = tuple[Literal["output"], str, str, str]
"""The file that was just sent as "output" is one of `outputs`: its copy of the code, path and signature."""
OutputTrouble = tuple[Literal["trouble"], str, str]
"""One of `outputs` that cannot be sent, and why."""
Bundle = tuple[Literal["bundle"], BundleListing]
"""Attempts that have only a few small files. All their bytes follow in one frame."""
Attempts = tuple[Literal["attempts"], Optional[str], list[AttemptRecord], Cursor]
"""A journal's name, records whose files have all been sent, and how far the journal has been read."""

DeliveryFrame = Union[Folder, Link, File, Output, OutputTrouble, Bundle, Attempts]


class FetchRest(StreamingRequest[None, DeliveryFrame]):
    """Sends a finished attempt's files, apart from those that the globs in `fetched` match."""

    folder: str
    record: AttemptRecord
    fetched: list[str] | None


class FileNotes:
    """What happened to an attempt's files on their way. The row's note names the first of each kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, int]] = {}
        self.why: str | None = None
        """Why the latest file was not fetched."""

    def add(self, kind: str, note: str) -> None:
        first, count = self._kinds.get(kind, (note, 0))
        self._kinds[kind] = first, count + 1

    def not_fetched(self, name: str, why: str | None) -> None:
        self.why = why
        self.add("left", f"{shown_name(name)} was not fetched: {why}")

    def write_into(self, record: AttemptRecord) -> None:
        for note, count in self._kinds.values():
            add_note(record, note + (f" (and {count - 1:,} more)" if count > 1 else ""))
        if "left" in self._kinds:
            record["incomplete"] = True
