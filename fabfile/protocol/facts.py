"""Questions about a node itself."""

from __future__ import annotations

from typing import TypedDict

from .gpus import Gpu
from .request import Request


class NodeFacts(TypedDict):
    busy: int
    closed: str | None
    """Why it starts no cell: it is drained, or outside its hours."""
    waiting: list[str]
    """Why the cells that are queued there do not start."""
    load: float
    memory_mb: int | None
    memory_free_mb: int | None
    disk_free_mb: int
    gpus: list[str]
    """Their names."""
    devices: list[Gpu]
    has_python: bool


class GetFacts(Request[NodeFacts]):
    pass


class GetLoginAddress(Request["str | None"]):
    """The address at which this login arrived."""


class HasProgram(Request[bool]):
    name: str
