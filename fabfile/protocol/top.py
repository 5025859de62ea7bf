"""What is loading a node."""

from __future__ import annotations

from typing import TypedDict

from .request import Request


class TopProcess(TypedDict):
    pid: int
    user: str
    cpu_percent: int
    """Of one core."""
    memory_mb: int
    program: str


class GetTop(Request[list[TopProcess]]):
    """The processes that use the most CPU now, and then the largest."""
