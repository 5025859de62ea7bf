"""Requests that keep a sweep's plan on its nodes, and that find it again when the run's folder has gone."""

from __future__ import annotations

from typing import Any, TypedDict

from ..request import Request, StreamingRequest
from .journal import QueuedCell, RoundSettings

FORMAT = 1


class Description(TypedDict):
    """description.json, beside the journal and plan.jsonl.gz."""

    format: int
    name: str
    created: float
    round: int
    total: int
    nodes: list[str]
    digest: str
    """Of the packed plan."""
    mappings: dict[str, Any]
    dropped: list[int]


class StoredSweep(TypedDict):
    id: str
    source: str
    """The node's alias, or `slurm`."""
    description: Description | None
    """The first release kept none."""
    modified: float
    round: int
    stopped_round: int
    running: int
    waiting: int
    ok: list[int]
    failed: list[int]


class KeepPlan(Request[None]):
    """The packed plan follows as a stream."""

    folder: str
    description: Description


class ListSweeps(Request[list[StoredSweep]]):
    """The sweeps in the workdir, except those whose ids are `known`."""

    known: list[str]


class SendPlan(StreamingRequest[None, bytes]):
    folder: str


class SendQueuedCells(StreamingRequest[list[RoundSettings], list[QueuedCell]]):
    """For a run that kept no plan: every cell that was ever queued here. The reply has the rounds' settings."""

    folder: str
