"""Requests that copy cells' `{checkpoint}` folders. Each `folder` is the run's, below the workdir's .fabfleet/.

Of two copies, the better one holds more seconds of work. Those are added up over the attempts that led to it, each
by its own node's clock. So neither a wrong clock nor a node that returns with an old copy sets a cell back.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypedDict

from ..request import Request, StreamingRequest
from .journal import FileSettings

STARTED_BEFORE = "#restarted"
"""A key among a queued cell's values, if the cell has started on another node."""


def uses_checkpoints(files: Iterable[FileSettings | None]) -> bool:
    return any(file and "needs_checkpoint" in file for file in files)


class Checkpoint(TypedDict):
    cell: int
    work_s: float
    is_empty: bool


class ListCheckpoints(Request[list[Checkpoint]]):
    """Those of the cells that have started here, or were given one, and are not ok."""

    folder: str


class SendCheckpoint(StreamingRequest[float, bytes]):
    """Sends a stream of common/folder_copy.py, which is empty if the cell is saving. The reply is its `work_s`."""

    folder: str
    cell: int
    have: dict[str, list[int]]
    is_running: bool


class GetCheckpointFiles(Request[dict[str, list[int]]]):
    folder: str
    cell: int


class ReceiveCheckpoint(Request[None]):
    """A stream of common/folder_copy.py follows. It is passed over if the cell has started meanwhile."""

    folder: str
    cell: int
    work_s: float
