"""What the agent knows about its node, for as long as one login lasts."""

from __future__ import annotations

import os
from typing import Any

from ..common.command import expand_home
from ..common.wire import Wire
from ..protocol.hello import NodeSettings


class Session:
    def __init__(self, wire: Wire, node: NodeSettings) -> None:
        self.wire = wire
        self.alias: str = node["alias"]
        self.workdir = expand_home(node["workdir"])
        self.python: str = os.path.expanduser(node["python"])
        self.env: dict[str, str] = node["env"]
        self.kept: dict[str, Any] = {}
        """What an operation keeps between requests."""

    @property
    def state(self) -> str:
        return os.path.join(self.workdir, ".fabfleet")

    @property
    def values(self) -> dict[str, str]:
        return {"node": self.alias, "python": self.python}


def core_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1
