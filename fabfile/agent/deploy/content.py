"""Stores a large file once, however many runs have used it.

While cells may run in a copy of the code, its large files are its own, because a hard link would carry a cell's
writes to other runs. Afterwards they become hard links to .fabfleet/content/HASH.MTIME, which is linked to the
workdir's file too. A write to any of these changes the time, and so shows that the content is lost.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections import Counter
from typing import TypedDict

from ...common import nfs
from ...common.files import clone_file, list_folder, read_json, remove_file, write_json
from ...common.inputs import sha256_of
from ...protocol.deploy import FillLargeFiles, Hashes, HashInputs, ShareLargeFiles, UnshareLargeFiles
from ...protocol.request import handles
from ..reservations import Reservations
from ..session import Session
from .mirror import lock_workdir, read_manifest
from .unchanged import signature

_SUFFIX = ".large"


class LargeFile(TypedDict):
    """What FOLDER.large records of each large file in the copy FOLDER."""

    hash: str
    mode: int
    own: list[int]
    """The stamp of the copy's own file, before any cell ran."""
    synced: list[int] | None
    """The inode and time of the workdir's file, if sync wrote it and it has this content."""
    shared: bool


def stamp(path: str) -> list[int]:
    """A file's inode, times and size, which change with every write. Empty if there is no such file."""
    try:
        info = os.lstat(path)
    except OSError:
        return []
    return [info.st_ino, info.st_mtime_ns, info.st_ctime_ns, info.st_size]


def _read(folder: str) -> dict[str, LargeFile]:
    files: dict[str, LargeFile] = read_json(folder + _SUFFIX, {})
    return files


def known_in(folder: str) -> set[str]:
    """The large files of a copy that no cell has written."""
    files = _read(folder)
    return {path for path, file in files.items() if file["shared"] or _is_unchanged(f"{folder}/{path}", file)}


def _is_unchanged(path: str, file: LargeFile) -> bool:
    """Whether the file is as it was before any cell ran.

    If only its ctime differs it is hashed: a new hard link does that, but so does a write that sets the time
    back.
    """
    now, own = stamp(path), file["own"]
    return now == own or (now[:2] == own[:2] and sha256_of(path) == file["hash"])


def _content(session: Session) -> str:
    return os.path.join(session.state, "content")


def _stored(session: Session) -> dict[str, str]:
    """By hash, the files that nothing has written to."""
    found = {}
    for name in list_folder(_content(session)):
        (hash, _, time), path = name.partition("."), os.path.join(_content(session), name)
        if time.lstrip("-").isdigit() and stamp(path)[1:2] == [int(time)]:
            found[hash] = path
    return found


def note_large_files(session: Session, folder: str, hashes: dict[str, str]) -> None:
    """Records a copy's large files. Call it under the workdir's lock, before any cell runs in the copy."""
    synced, files = read_manifest(session)["files"], {}
    for path, hash in hashes.items():
        own, there = os.path.join(folder, path), os.path.join(session.workdir, path)
        if (here := signature(own)) and here[0] == "f":
            # A link to one of the user's own files would change its ctime, and with it the project's digest.
            is_same = path in synced and synced[path][2] and signature(there) == here
            files[path] = LargeFile(
                hash=hash,
                mode=int(here.split()[1]),
                own=stamp(own),
                synced=stamp(there)[:2] if is_same else None,
                shared=False,
            )
    write_json(folder + _SUFFIX, files)


@handles(FillLargeFiles)
def fill(session: Session, folder: str, wanted: Hashes, modes: dict[str, int]) -> Hashes:
    with lock_workdir(session):
        return _fill(session, os.path.join(session.state, folder), wanted, modes)


def _fill(session: Session, folder: str, wanted: Hashes, modes: dict[str, int]) -> Hashes:
    stored = _stored(session)
    others: Hashes = {}
    for path, hash in wanted.items():
        target, there = os.path.join(folder, path), os.path.join(session.workdir, path)
        source = stored.get(hash or "", there)
        remove_file(target)
        if not os.path.isfile(source):
            others |= {path: None} if hash else {}
            continue
        clone_file(source, target)
        os.chmod(target, modes[path])
        if source != there:
            os.utime(target)  # With its old time, it might pass for a copy of the workdir's file.
        elif hash and (found := sha256_of(target)) != hash:
            others[path] = found
    return others


@handles(UnshareLargeFiles)
def unshare(session: Session, folder: str) -> Hashes:
    folder = os.path.join(session.state, folder)
    with lock_workdir(session):
        files = _read(folder)
        shared = {path: file for path, file in files.items() if file["shared"]}
        wanted: Hashes = {path: file["hash"] for path, file in shared.items()}
        others = _fill(session, folder, wanted, {path: file["mode"] for path, file in shared.items()})
        for path in shared.keys() - others.keys():
            files[path].update({"shared": False, "own": stamp(os.path.join(folder, path))})
        if shared:
            write_json(folder + _SUFFIX, files)
    return others


@handles(ShareLargeFiles)
def share(session: Session, folder: str) -> bool:
    parent = os.path.join(session.state, folder)
    if any(entry.get("folder") == parent for entry in Reservations(session.alias).reap()):
        return False
    with lock_workdir(session):
        for name in list_folder(parent):
            if name.endswith(_SUFFIX):
                _share_copy(session, os.path.join(parent, name[: -len(_SUFFIX)]))
        _remove_unused(session)
    return True


def _share_copy(session: Session, folder: str) -> None:
    files = _read(folder)
    unchanged = [
        path for path, file in files.items() if not file["shared"] and _is_unchanged(f"{folder}/{path}", file)
    ]
    if not unchanged:
        return
    for path in unchanged:
        files[path]["shared"] = True
    write_json(folder + _SUFFIX, files)  # first, so that no crash leaves a link that is not known as one
    os.makedirs(_content(session), exist_ok=True)
    stored, in_workdir = _stored(session), _synced_inodes(session)
    for path in unchanged:
        file, own, there = files[path], os.path.join(folder, path), os.path.join(session.workdir, path)
        is_synced = stamp(there)[:2] == file["synced"]
        with contextlib.suppress(OSError):  # a disk without hard links keeps the copy's own file
            hash, source = file["hash"], there if is_synced else own
            name = os.path.join(_content(session), f"{hash}.{stamp(source)[1]}")
            if hash not in stored:
                _link(session, source, name)
                stored[hash] = name
            elif is_synced and stamp(stored[hash])[0] not in in_workdir:
                # The same content was synced again. It takes the new file's time, so that sync sees no change.
                info = os.stat(there)
                os.chmod(stored[hash], stat.S_IMODE(info.st_mode))
                os.utime(stored[hash], ns=(info.st_atime_ns, info.st_mtime_ns))
                os.rename(stored[hash], name)
                stored[hash] = name
                _link(session, name, there)
            in_workdir.update(stamp(there)[:1])
            _link(session, stored[hash], own)


def _link(session: Session, source: str, target: str) -> None:
    draft = os.path.join(_content(session), "draft")
    remove_file(draft)
    os.link(source, draft)
    os.replace(draft, target)
    remove_file(draft)  # it stays if both names were one file already


def _synced_inodes(session: Session) -> set[int]:
    paths = read_manifest(session)["files"]
    return {inode for path in paths for inode in stamp(os.path.join(session.workdir, path))[:1]}


def _remove_unused(session: Session) -> None:
    paths = [os.path.join(_content(session), name) for name in list_folder(_content(session))]
    in_workdir = _synced_inodes(session) if paths else set()
    for path in paths:
        info = nfs.fresh_stat(path)  # Another node may have linked to it just now.
        if info.st_nlink == 1 + (info.st_ino in in_workdir):
            remove_file(path)


def remove_unused(session: Session) -> None:
    """Removes the contents that no copy links to."""
    if list_folder(_content(session)):
        with lock_workdir(session):
            _remove_unused(session)


def bytes_only_for(session: Session, parent: str) -> int:
    """The size of the contents that nothing links to but the copies in `parent`."""
    if not (names := list_folder(_content(session))):
        return 0
    copies = [f"{parent}/{name[: -len(_SUFFIX)]}" for name in list_folder(parent) if name.endswith(_SUFFIX)]
    links = Counter(inode for copy in copies for path in _read(copy) for inode in stamp(f"{copy}/{path}")[:1])
    total = 0
    for name in names:
        with contextlib.suppress(FileNotFoundError):
            info = os.lstat(os.path.join(_content(session), name))
            total += info.st_blocks * 512 if info.st_nlink == 1 + links[info.st_ino] else 0
    return total


@handles(HashInputs)
def hash_inputs(session: Session, folder: str, inputs: list[str]) -> Hashes:
    from ...common.inputs import hashes_of

    return hashes_of(os.path.join(session.state, folder), inputs, os.path.join(session.state, "hashes.json"))
