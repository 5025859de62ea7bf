"""One run of the command on some nodes, and what an engine must do to carry it out."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from .evidence import Subset

Status = Literal["pass", "fail", "hang", "interrupted"]


@dataclass
class Trial:
    index: int
    nodes: Subset
    started: float = field(default_factory=time.time)
    command: str = ""
    status: Status = "interrupted"
    reason: str = ""
    wall_s: float = 0
    """Without the time in Slurm's queue."""
    queued_s: float = 0

    @property
    def name(self) -> str:
        return f"trial-{self.index:03}"

    def as_json(self) -> dict[str, Any]:
        return {
            "index": self.index,
            "nodes": self.nodes,
            "status": self.status,
            "reason": self.reason,
            "started": round(self.started, 3),
            "wall_s": round(self.wall_s, 3),
            "queued_s": round(self.queued_s, 3),
            "log": f"{self.name}.log",
        }


class Log(Protocol):
    def __call__(self, *lines: str) -> None:
        """The first call makes the file, and heads it with the trial's command."""


class Engine(Protocol):
    nodes: list[str]
    """In the order of their ranks."""

    def run(self, trial: Trial, log: Log) -> None:
        """Fills in the trial, and returns once its processes have gone. Several threads call it at once."""

    def interrupt(self) -> None:
        """Makes the trials that run, and any that start later, return soon."""

    def close(self) -> None: ...
