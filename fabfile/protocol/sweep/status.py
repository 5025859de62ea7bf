"""Requests that look at a run's journals or remove them, and that run no cell."""

from __future__ import annotations

from typing import TypedDict, Union

from ..request import Request, StreamingRequest
from .delivery import KnownOutputs
from .journal import Cursor, Status

CellEnding = tuple[int, int, Status]
"""A cell, a round, and how the cell ended in it."""

LogFrame = Union[tuple[int, str], bytes]
"""A cell and an attempt, or more of that attempt's log. An empty attempt says that the cell has ended."""


class RunProgress(TypedDict):
    running: int
    ended: list[CellEnding]
    """The endings that have not been collected."""


class GetProgress(Request[RunProgress]):
    folder: str
    cursors: dict[str, Cursor]


class FollowLogs(StreamingRequest[bool, LogFrame]):
    """Sends the logs of running attempts, and on later calls all that is new. Says whether more may come."""

    folder: str
    cell: int | None
    most: int | None
    """How many bytes the first call goes back in each log."""


class Clean(Request[int]):
    """Removes the run from the node, and returns the bytes that this frees."""

    folder: str
    cursors: dict[str, Cursor]
    outputs: KnownOutputs
    force: bool
    dry_run: bool
