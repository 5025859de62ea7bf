"""Finds the mpirun that a job would run on this node."""

from __future__ import annotations

import os

from ...common import children
from ...common.environment import extended
from ...common.errors import RefusedError
from ...protocol.gang.mpi import GetMpirunVersion
from ...protocol.request import handles
from ..session import Session

_TIMEOUT = 25


@handles(GetMpirunVersion)
def mpirun_version(session: Session, env: dict[str, str]) -> str | None:
    folder = session.workdir if os.path.isdir(session.workdir) else "/"
    try:
        done = children.run(
            ["mpirun", "--version"], extended(session.environment, env), folder, timeout=_TIMEOUT
        )
    except FileNotFoundError:
        return None
    if done.code is None:
        raise RefusedError(f"mpirun --version gave no answer for {_TIMEOUT} s")
    if done.code:
        said = " ".join(done.stderr.split())[-500:]
        raise RefusedError(f"mpirun --version ended with status {done.code}: {said}")
    return done.stdout + done.stderr
