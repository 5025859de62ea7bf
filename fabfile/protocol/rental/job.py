"""One member's part in a rented job, and where it keeps things. The controller uses it too."""

from __future__ import annotations

import os
from dataclasses import dataclass

FORMAT = 1
STATE = ".fabfleet"
WRAPPER = f"{STATE}/become_entry.py"

NEW, RUNNING, ENDED, STOPPED = "not started", "running", "ended", "stopped"


@dataclass(frozen=True)
class Job:
    """Holds no secret. Paths start at the job's folder, so that they hold inside a container too."""

    id: str
    index: int
    runtime: str
    image: str
    url: str
    sha256: str
    max_bytes: int
    user_agent: str
    entry: str
    env: dict[str, str]
    token_variable: str
    start_timeout: float
    stop_timeout: float
    settle: float

    def path(self, *inner: str) -> str:
        return os.path.join(os.path.expanduser("~"), "emt-experiments", self.id, *inner)

    def state_file(self, kind: str) -> str:
        """By member, since members may share a home."""
        return f"{STATE}/node-{self.index}.{kind}"

    @property
    def code(self) -> str:
        return f"runtime-{self.sha256[:16]}"

    @property
    def token_file(self) -> str:
        return self.state_file("token")

    @property
    def entered_file(self) -> str:
        """Exists from the moment that the entry is bound to run."""
        return self.state_file("entered")
