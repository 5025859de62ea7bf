"""Answers an executor's requests: the files that its calls share, and how long idle workers stay."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ...common import children
from ...common.errors import RefusedError
from ...common.files import remove_file, remove_tree, replace_file, safe_name
from ...protocol.request import handles
from ...protocol.sweep.calls import (
    SHARED,
    KeepWorkers,
    ListMissing,
    PutShared,
    ReleaseWorkers,
    WhichPython,
)
from ...protocol.sweep.function import LINGER
from ..reservations import wake
from ..session import Session
from .queue import RunQueue

_NAME_PYTHON = """import sys
assert sys.version_info >= (3, 9)
print(sys.implementation.name, "%d.%d" % sys.version_info[:2])"""


@handles(WhichPython)
def which_python(session: Session) -> str:
    argv = [session.python, "-I", "-S", "-c", _NAME_PYTHON]
    lines = children.run(argv, session.environment, session.workdir, timeout=120).stdout.splitlines()
    if not lines:
        raise RefusedError(
            f"{session.python} does not start, or is older than Python 3.9. Set python in hosts.yaml."
        )
    return lines[-1]


def _shared(session: Session, folder: str, name: str = "") -> str:
    return os.path.join(session.state, folder, SHARED, safe_name(name))


@handles(ListMissing)
def list_missing(session: Session, folder: str, names: list[str]) -> list[str]:
    return [name for name in names if not os.path.exists(_shared(session, folder, name))]


@handles(PutShared)
def put_shared(session: Session, folder: str, sizes: dict[str, int]) -> None:
    os.makedirs(_shared(session, folder), mode=0o700, exist_ok=True)

    def contents(left: int) -> Iterator[bytes]:
        while left > 0:
            left -= len(chunk := session.wire.receive())
            yield chunk

    for name, size in sizes.items():
        replace_file(_shared(session, folder, name), contents(size), durable=True)


@handles(KeepWorkers)
def keep_workers(session: Session, folder: str) -> None:
    with contextlib.suppress(OSError):  # the exchange that follows says what is wrong with the disk
        replace_file(os.path.join(session.state, folder, LINGER), [])


@handles(ReleaseWorkers)
def release_workers(session: Session, folder: str) -> None:
    queue: RunQueue = session.kept["queue"]
    remove_file(os.path.join(session.state, folder, LINGER))
    with queue.reservations.locked():
        queue.refresh()
        for pool in queue.pools:
            wake(pool)
    if not queue.journal.has_work:
        remove_tree(_shared(session, folder))
