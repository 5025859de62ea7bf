"""Questions about a node's MPI."""

from __future__ import annotations

from ..request import Request


class GetMpirunVersion(Request["str | None"]):
    """Returns what `mpirun --version` prints, or None if there is no mpirun on the PATH."""

    env: dict[str, str]
    """The job's own variables, on top of the node's."""
