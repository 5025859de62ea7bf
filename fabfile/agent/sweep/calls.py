"""Answers an executor's requests: its calls' shared files and later code, and how long idle workers stay."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from ...common import children, nfs
from ...common.errors import RefusedError
from ...common.files import clone_file, remove_file, remove_tree, replace_file, safe_name
from ...protocol.calls import (
    SHARED,
    Changes,
    KeepWorkers,
    ListMissing,
    MakeLaterCopy,
    PutShared,
    ReleaseWorkers,
    WhichPython,
)
from ...protocol.function import LINGER, SHARED_FILES
from ...protocol.request import handles
from ..deploy import snapshot
from ..reservations import wake
from ..session import Session
from .queue import RunQueue

_LARGEST_COPIED = 2**20
"""A changed file up to this size is copied. A larger one becomes a hard link to the shared file."""
_NAME_PYTHON = """import sys
assert sys.version_info >= (3, 9)
print(sys.implementation.name, "%d.%d" % sys.version_info[:2])"""


@handles(WhichPython)
def which_python(session: Session, python: str) -> str:
    argv = [python, "-I", "-S", "-c", _NAME_PYTHON]
    lines = children.run(argv, session.environment, session.workdir, timeout=120).stdout.splitlines()
    if not lines:
        raise RefusedError(f"{python} does not start, or is older than Python 3.9. Set python in hosts.yaml.")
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


@handles(MakeLaterCopy)
def make_later_copy(session: Session, folder: str, first: str, name: str, changes: Changes) -> None:
    import shutil

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:  # some disks have no hard links
            clone_file(source, target)

    if snapshot.has_copy(session, folder=f"{folder}/{name}"):
        return
    source, copy = (os.path.join(session.state, folder, each) for each in (first, name))
    remove_tree(copy)
    not_code = shutil.ignore_patterns("__pycache__", SHARED_FILES, nfs.LEFTOVERS)
    shutil.copytree(source, copy, symlinks=True, ignore=not_code, copy_function=link)
    for path, entry in sorted(changes.items()):
        target = os.path.join(copy, path)
        kind, _, detail = (entry or "").partition(" ")
        if (
            os.path.realpath(parent := os.path.dirname(target))
            != os.path.realpath(copy) + parent[len(copy) :]
        ):
            continue  # its folder has become a link, and the files behind that are not ours
        if os.path.islink(target) or os.path.isfile(target):
            os.unlink(target)
        elif kind != "d":
            remove_tree(target)
        if kind:
            os.makedirs(target if kind == "d" else parent, exist_ok=True)
        if kind == "l":
            os.symlink(snapshot._link_target(session.workdir, path, detail), target)
        elif kind == "f":
            mode, content = detail.split()
            content = _shared(session, folder, content)
            (link if os.path.getsize(content) > _LARGEST_COPIED else clone_file)(content, target)
            os.chmod(target, int(mode))
    snapshot.finish(session, folder=f"{folder}/{name}", outputs=[], large={})


@handles(KeepWorkers)
def keep_workers(session: Session, folder: str) -> None:
    with contextlib.suppress(OSError):  # the exchange that follows says what is wrong with the disk
        replace_file(os.path.join(session.state, folder, LINGER), [])


@handles(ReleaseWorkers)
def release_workers(session: Session, folder: str) -> None:
    remove_file(os.path.join(session.state, folder, LINGER))
    queue: RunQueue | None = session.kept.get("queue")  # the machine that submits to Slurm has none
    if queue:
        with queue.reservations.locked():
            queue.refresh()
            for pool in queue.pools:
                wake(pool)
    if not (queue and queue.journal.has_work):
        remove_tree(_shared(session, folder))
