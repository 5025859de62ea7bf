"""Requests about the attempts that run now. `log` is a path below the workdir's .fabfleet/."""

from __future__ import annotations

from ...common.logs import Metrics
from ..request import Request
from .status import AttemptView


class GetRunning(Request[list[AttemptView]]):
    """On a login that is kept, each call reads only what the journals have gained since the last."""

    folder: str
    details: bool


class ReadMetrics(Request[list[Metrics]]):
    log: str


class ReadLog(Request[tuple[int, str]]):
    """Where the piece begins, and its bytes as Latin-1. If more than `most` follow `start`, it is the last of them."""

    log: str
    start: int
    most: int
