"""Requests that look at a run's journals or remove them, and that run no cell."""

from __future__ import annotations

from typing import Any, TypedDict, Union

from ..request import Request, StreamingRequest
from .delivery import KnownOutputs
from .journal import Cursor, Status

CellEnding = tuple[int, int, Status]
"""A cell, a round, and how the cell ended in it."""

LogFrame = Union[tuple[int, str], bytes]
"""A cell and an attempt, or more of that attempt's log. An empty attempt says that the cell has ended."""


class _Attempt(TypedDict):
    cell: int
    node: str
    age_s: float
    """So far, or its wall time once it has ended."""


class AttemptView(_Attempt, total=False):
    """An attempt that runs, or that has ended and is not collected yet."""

    id: str
    slot: int
    log: str
    """Its path below the workdir's .fabfleet/."""
    seen_at: float
    """Only where it is remembered from an earlier look."""
    # The details, as far as they can be told:
    gpus: list[str]
    memory_mb: float
    last_line: str
    metrics: dict[str, Any]
    # Once it has ended:
    status: Status
    round: int
    exit_code: int
    note: str
    error_line: str


class RunProgress(TypedDict):
    running: int
    ended: list[CellEnding]
    """The endings that have not been collected."""
    attempts: list[AttemptView]
    """Those that run."""
    uncollected: list[AttemptView]
    """The attempts of `ended`. Without details they are only the latest, which is enough for an ETA."""


class GetProgress(Request[RunProgress]):
    folder: str
    cursors: dict[str, Cursor]
    details: bool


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
