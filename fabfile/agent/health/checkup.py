"""What `doctor` finds out on one node."""

from __future__ import annotations

import os
import random
import socket
import tempfile
import time
import zlib

from ...common import children
from ...common.errors import RefusedError, describe
from ...common.files import free_bytes
from ...protocol.health.checkup import Checkup, GetTime, RunCheckup
from ...protocol.request import handles
from .. import facts
from ..reservations import Reservations
from ..session import Session

_CPU_SECONDS = 0.3


@handles(GetTime)
def clock(session: Session) -> float:
    return time.time()


@handles(RunCheckup)
def examine(session: Session, lan_ip: str | None) -> Checkup:
    return {
        "python": _python_version(session),
        "workdir_problem": _workdir_problem(session),
        "free_bytes": free_bytes(session.workdir),
        "owns_lan_ip": lan_ip is not None and _is_own(lan_ip),
        "gpus": facts.gpu_names(facts.devices(session)),
        "cpu_score": _cpu_score(),
    }


def _python_version(session: Session) -> str | None:
    """The version of the Python that commands get, which need not be the agent's."""
    argv = [session.python, "-c", "import platform; print(platform.python_version())"]
    folder = session.workdir if os.access(session.workdir + "/.", os.X_OK) else os.getcwd()
    try:
        done = children.run(argv, session.environment, folder, timeout=30)
    except OSError:
        return None
    words = done.stdout.split()
    return words[-1] if words and done.code == 0 else None


def _workdir_problem(session: Session) -> str | None:
    """Makes no workdir, since its absence is how a node shows that it was never synced."""
    folder = session.workdir
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"fabfleet")
    except OSError as error:
        return f"cannot write to {folder}: {error.strerror}"
    try:
        Reservations(session.alias)
    except (OSError, RefusedError) as error:
        reason = describe(error) if isinstance(error, OSError) else str(error).rstrip(".")
        return f"cannot keep its list of running work: {reason}"
    return None


def _is_own(address: str) -> bool:
    try:
        family, kind, _, _, where = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(where)
    except (OSError, UnicodeError):
        return False
    return where[0] not in ("0.0.0.0", "::")


def _cpu_score() -> float:
    """MB a second that one core compresses, in the fastest of many short turns, so other load counts little.

    The work is zlib's, since a loop in Python would measure the Python's version.
    """
    data = bytes(random.Random(0).choices(b"abcdefgh \n", k=2**15))
    fastest = float("inf")
    give_up = time.perf_counter() + _CPU_SECONDS
    while fastest == float("inf") or time.perf_counter() < give_up:
        started = time.perf_counter()
        zlib.compress(data, 6)
        fastest = min(fastest, time.perf_counter() - started)
    return len(data) / 1e6 / fastest
