"""Finds which Dask the node's own Python has. The agent itself sees no installed packages."""

from __future__ import annotations

from ...common import children
from ...protocol.request import handles
from ...protocol.sweep.dask_version import GetDaskVersion
from ..session import Session

_PROBE = "import sys; del sys.path[0]; import importlib.metadata as m; print(m.version('distributed'))"


@handles(GetDaskVersion)
def version(session: Session) -> str | None:
    argv = [session.python, "-c", _PROBE]
    try:
        done = children.run(argv, session.environment, session.workdir, timeout=60)
    except OSError:
        return None
    return done.stdout.split()[-1] if done.code == 0 else None
