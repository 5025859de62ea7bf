"""What `doctor` asks one node."""

from __future__ import annotations

from typing import TypedDict

from ..request import Request


class Checkup(TypedDict):
    python: str | None
    """The version of the Python that commands get, if that runs."""
    workdir_problem: str | None
    free_bytes: int
    owns_lan_ip: bool
    gpus: list[str]
    cpu_score: float


class GetTime(Request[float]):
    """The node's clock, in seconds since the epoch."""


class RunCheckup(Request[Checkup]):
    lan_ip: str | None
