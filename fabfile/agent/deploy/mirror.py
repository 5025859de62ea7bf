"""The node's half of sync. Its manifest says which files sync put here, and only those are ever removed."""

from __future__ import annotations

import contextlib
import fcntl
import os
from typing import Optional, TypedDict

from ...common import nfs
from ...common.errors import RefusedError
from ...common.files import folder_identity, read_json, refuse_name_clashes, remove_file, write_json
from ...common.locks import locked
from ...protocol.deploy import (
    BeginSync,
    CompareFiles,
    Differences,
    FinishSync,
    HasWorkdir,
    InUse,
    LinkWorkdir,
    UnpackFiles,
)
from ...protocol.request import handles
from .. import migrate
from ..session import Session, close_synced, close_workdir
from .unchanged import MANIFEST, is_intact, signature, summary

FORMAT = 1
DELTA_BYTES = 2**18
"""From this size on, sending only a file's differences is worth starting rsync."""

SyncedFile = tuple[str, Optional[str], bool]
"""The source's signature, the signature here (None while it is being written), and whether sync wrote it."""


class Manifest(TypedDict):
    format: int
    digest: str | None
    """The project's digest at the last sync, or None while one is under way."""
    files: dict[str, SyncedFile]
    mode: int | None
    """The workdir's mode when its files were made private. None if they never were."""


class OpenSync(TypedDict):
    lock: contextlib.ExitStack
    files: dict[str, SyncedFile]
    is_source: bool


_open_syncs: dict[Session, OpenSync] = {}


def lock_workdir(session: Session) -> contextlib.AbstractContextManager[None]:
    """Locks the workdir, so that nodes which share it take turns."""
    session.make_state_folder()
    return locked(os.path.join(session.state, "sync.lock"))


def read_manifest(session: Session) -> Manifest:
    stored = read_json(_manifest_path(session), {"format": FORMAT, "digest": None, "files": {}})
    manifest: Manifest = migrate.upgrade_manifest(stored)
    if manifest["format"] > FORMAT:
        raise RefusedError(f"{session.workdir} was synced by a newer fabfleet. Upgrade this one.")
    return manifest


def _manifest_path(session: Session) -> str:
    return os.path.join(session.state, MANIFEST)


def _write_manifest(session: Session, digest: str | None, files: dict[str, SyncedFile]) -> None:
    mode = os.stat(session.workdir).st_mode
    manifest = Manifest(format=FORMAT, digest=digest, files=files, mode=mode)
    write_json(
        _manifest_path(session), {"summary": summary(digest, mode, files) if digest else "", **manifest}
    )


def _written(files: dict[str, SyncedFile]) -> dict[str, bool]:
    return {path: ours for path, (_, _, ours) in files.items()}


def _is_source(workdir: str, source: list[int], hosts_files: dict[str, list[int]]) -> bool:
    if not nfs.exists(workdir) or (found := folder_identity(workdir))[:1] != source[:1]:
        return False
    paths = {os.path.join(workdir, path): identity for path, identity in hosts_files.items()}
    return found == source or any(nfs.exists(p) and folder_identity(p) == paths[p] for p in paths)


@handles(BeginSync)
def begin(session: Session, digest: str, source: list[int], hosts_files: dict[str, list[int]]) -> bool:
    is_source = _is_source(session.workdir, source, hosts_files)
    with contextlib.ExitStack() as lock:
        lock.enter_context(lock_workdir(session))
        os.chdir(session.workdir)
        manifest = read_manifest(session)
        known = manifest["files"]
        nfs.refresh_each(sorted(path for path, (source, _, _) in known.items() if source[0] == "d"))
        mode = os.stat(session.workdir).st_mode
        if mode & 0o077 and not is_source:
            close_workdir(
                session.workdir, migrate.made_workdir(session.workdir, manifest["mode"], _written(known))
            )
        if (manifest["digest"], manifest["mode"]) == (digest, mode) and is_intact(known):
            return True
        _open_syncs[session] = {"lock": lock.pop_all(), "files": known, "is_source": is_source}
    return False


@handles(CompareFiles)
def compare(session: Session, wanted: dict[str, str]) -> Differences:
    sync = _open_syncs[session]
    nfs.refresh_each(sorted(path for path, source in wanted.items() if source[0] == "d"))
    if sync["is_source"]:
        sync["files"] = {path: (source, signature(path), False) for path, source in wanted.items()}
        return {"whole": [], "delta": [], "removed": []}
    refuse_name_clashes(wanted, session.state, "the node")
    known = sync["files"]
    changing = [
        path for path, (source, _, _) in known.items() if source[0] != "d" and wanted.get(path) != source
    ]
    if changing and (launches := _launches_in(session.alias, session.workdir)):
        session.wire.send(InUse(launches=launches, paths=changing))
    gone = [path for path in known if wanted.get(path, "?")[0] != known[path][0][0]]
    removed = [path for path in sorted(gone, reverse=True) if _remove(path, *known.pop(path))]
    found: dict[str, str | None] = {}
    for path in wanted:
        folder = path.rpartition("/")[0]
        found[path] = signature(path) if not folder or found.get(folder, "d") else None
    stale = [path for path, source in wanted.items() if not _is_current(path, source, found[path], known)]
    for path in stale:
        known[path] = (wanted[path], None, True)
    # Ownership is stored before anything is written, so that an interrupted sync forgets no file.
    _write_manifest(session, None, known)
    for path in stale:
        if found[path] or wanted[path][0] != "f":
            _prepare(path, wanted[path])
    files = [path for path in stale if wanted[path][0] == "f"]
    delta = {
        path
        for path in files
        if (here := found[path]) and here[0] == "f" and int(here.split()[2]) >= DELTA_BYTES
    }
    return {
        "whole": [path for path in files if path not in delta],
        "delta": sorted(delta),
        "removed": removed,
    }


def _launches_in(alias: str, workdir: str) -> list[str]:
    from ..reservations import Reservations

    launches = filter(None, (entry.get("launch") for entry in Reservations(alias).peek().values()))
    return sorted({name for folder, name in launches if folder == workdir})


def _remove(path: str, source: str, here: str | None, ours: bool) -> bool:
    """Removes a path that sync wrote, unless it has changed or has contents. Says whether a file went."""
    current = signature(path)
    if not ours or current is None or (here or source)[0] != current[0] or here not in (None, current):
        return False
    if current == "d":
        with contextlib.suppress(OSError):
            os.rmdir(path)
        return False
    remove_file(path)
    return True


def _is_current(path: str, source: str, current: str | None, known: dict[str, SyncedFile]) -> bool:
    if current is None:
        return False
    if path in known:
        return known[path][0] == source and known[path][1] == current
    # The node's own folder, link to a folder, or identical file is used as it is, and stays its own.
    same = os.path.isdir(path) if source[0] == "d" else current in (source, source.rpartition(" ")[0])
    if same:
        known[path] = (source, current, False)
    return same


def _prepare(path: str, source: str) -> None:
    current = signature(path)
    if source[0] == "d":
        if current and not os.path.isdir(path):
            raise RefusedError(
                f"the project has a folder {path}, where the node has its own file. Move that away."
            )
        os.makedirs(path, exist_ok=True)
        os.chmod(path, int(source[2:]) | 0o700)
    elif current == "d":
        raise RefusedError(
            f"the project has a file {path}, where the node has its own folder. Move that away."
        )
    elif source[0] == "l":
        remove_file(path)
        os.symlink(source[2:], path)


@handles(UnpackFiles)
def receive_files(session: Session) -> None:
    from ...common.copy_frames import TOP, unpack
    from ...common.tree_copy import TreeCopy

    with contextlib.suppress(AttributeError, OSError):
        # What does not fit in the pipe, sshd keeps in a buffer that it copies whenever it grows.
        fcntl.fcntl(0, fcntl.F_SETPIPE_SZ, 2**20)
    folders = [
        f"./{path}" for path, (source, _, _) in _open_syncs[session]["files"].items() if source[0] == "d"
    ]
    with TreeCopy(session.workdir, [TOP, *folders]) as copy:
        copy.take_all(unpack(session.wire.receive_stream()))


@handles(FinishSync)
def finish(session: Session, digest: str) -> None:
    sync = _open_syncs.pop(session)
    with sync["lock"]:
        closed = set(close_synced(session.workdir, _written(sync["files"])))
        files = {
            path: (source, here if here and path not in closed else signature(path), ours)
            for path, (source, here, ours) in sync["files"].items()
        }
        _write_manifest(session, digest, files)


@handles(HasWorkdir)
def has_workdir(session: Session) -> bool:
    return nfs.exists(session.workdir) and os.path.isdir(session.workdir)


@handles(LinkWorkdir)
def link_workdir(session: Session) -> str:
    link = f"/tmp/fabfleet-link-{os.urandom(8).hex()}"
    os.symlink(session.workdir, link)
    _open_syncs[session]["lock"].callback(remove_file, link)
    return link
