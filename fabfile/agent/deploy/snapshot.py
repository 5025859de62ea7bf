"""A run's own copy of the code, so that later edits and syncs do not reach it."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable

from ...common.files import (
    clone_file,
    list_folder,
    read_json,
    refuse_name_clashes,
    remove_file,
    remove_tree,
    write_json,
)
from ...common.trees import (
    Found,
    expand,
    fixed_part,
    flush_files,
    flush_tree,
    plain_size,
    predates_boot,
    walk,
)
from ...protocol.deploy import (
    CopyAsFound,
    CopySnapshot,
    FinishSnapshot,
    FlushSnapshot,
    HasSnapshot,
    PackSnapshot,
    SnapshotRecord,
    UnpackSnapshot,
)
from ...protocol.function import SHARED_FILES
from ...protocol.request import handles
from ..migrate import upgrade_snapshot_record
from ..session import Session
from .mirror import SyncedFile, lock_workdir, read_manifest
from .unchanged import signature

_NEVER_LINKED = {".fabfleet", "__pycache__"}


@handles(HasSnapshot)
def has_copy(session: Session, folder: str) -> bool:
    return is_whole(os.path.join(session.state, folder))


def is_whole(folder: str) -> bool:
    """Whether the copy was finished, and no power cut has since shortened its files. A cell's write changes a time."""
    if not predates_boot(folder + ".json"):
        return bool(plain_size(folder + ".json"))
    if not (record := _read_record(folder)):
        return False
    now = _stats_in(folder)
    return not any(
        (info := now.get(path)) and info.st_mtime_ns == time and info.st_size < size
        for (path, time), size in zip(record["files"].items(), record["sizes"])
    )


@handles(FlushSnapshot)
def flush_copy(session: Session, folder: str) -> None:
    flush_tree(folder := os.path.join(session.state, folder))
    flush_files([folder + ".json"])


@handles(CopySnapshot)
def copy_synced(session: Session, folder: str, digest: str, changed: list[str]) -> list[str] | None:
    folder = os.path.join(session.state, folder)
    with lock_workdir(session):
        manifest = read_manifest(session)
        if digest != manifest["digest"]:
            return None
        files = manifest["files"]
        _copy(session.workdir, folder, files)
        # Looked at after the copy, since the workdir may be a folder that somebody is editing.
        lacking = set(changed) | {
            path
            for path, (source, here, _) in files.items()
            if source[0] != "d" and signature(os.path.join(session.workdir, path)) != here
        }
    for path in lacking:
        remove_file(os.path.join(folder, path))
    return sorted(lacking)


@handles(CopyAsFound)
def copy_as_found(session: Session, folder: str, outputs: list[str]) -> dict[str, str]:
    from ...common.inputs import sha256_of

    folder = os.path.join(session.state, folder)
    with lock_workdir(session):
        _copy(session.workdir, folder, read_manifest(session)["files"])
    _clear_outputs(folder, outputs, session.workdir)
    return {path: sha256_of(os.path.join(folder, path)) for path in _stats_in(folder)}


@handles(PackSnapshot)
def pack_copy(session: Session, folder: str, without: list[str]) -> dict[str, list[int]]:
    from ...common.copy_frames import pack
    from ...common.copy_source import read_found
    from ...common.inputs import too_large

    folder = os.path.join(session.state, folder)
    files = {path: os.lstat(os.path.join(folder, path)) for path in _stats_in(folder)}
    left_out = too_large({path: info.st_size for path, info in files.items()}) | (files.keys() & without)
    kept = sorted(found for found in walk(folder) if found.name not in left_out)
    pieces = (
        piece for each in kept for piece in read_found(f"{folder}/{each.name}", f"./{each.name}", each.kind)
    )
    session.wire.send_stream(pack(pieces, compress=True))
    return {path: [files[path].st_size, files[path].st_mode & 0o777] for path in left_out}


@handles(UnpackSnapshot)
def unpack_sent(session: Session, folder: str, on_top: bool) -> None:
    link_target = functools.partial(_link_target, session.workdir)
    unpack_into(
        os.path.join(session.state, folder), session.wire.receive_stream(), link_target, on_top=on_top
    )


@handles(FinishSnapshot)
def finish(session: Session, folder: str, outputs: list[str], large: dict[str, str]) -> None:
    with lock_workdir(session):
        if large:
            from .content import note_large_files

            note_large_files(session, os.path.join(session.state, folder), large)
        synced = set(read_manifest(session)["files"])
        complete(os.path.join(session.state, folder), outputs, session.workdir, synced)


def unpack_into(
    folder: str,
    frames: Iterable[bytes],
    link_target: Callable[[str, str], str] = lambda _, leads_to: leads_to,
    *,
    on_top: bool = False,
) -> None:
    """Makes `folder` anew from these frames, or adds to it. `link_target` gets each link's path and target."""
    from ...common.copy_frames import TOP, unpack
    from ...common.tree_copy import TreeCopy

    if not on_top:
        remove_tree(folder)
        os.makedirs(folder)
    paths = []
    with TreeCopy(
        folder, [TOP, *(f"./{each.name}" for each in walk(folder) if each.kind == "folder")]
    ) as copy:
        for piece in unpack(frames):
            paths.append(path := piece.path[2:])
            copy.take(piece._replace(note=link_target(path, piece.note)) if piece.kind == "link" else piece)
    refuse_name_clashes(paths, folder, "the node")


def complete(folder: str, outputs: list[str], workdir: str | None, synced: set[str]) -> None:
    """Empties the outputs, links the node's own files, and marks the copy as whole."""
    _clear_outputs(folder, outputs, workdir or folder)
    if workdir:
        _link_the_rest(workdir, folder, synced, outputs)
    stats = _stats_in(folder)
    sizes = [info.st_size if info else 0 for info in stats.values()]
    write_json(folder + ".json", SnapshotRecord(outputs=outputs, files=_times(stats), sizes=sizes))


def _copy(workdir: str, folder: str, files: dict[str, SyncedFile]) -> None:
    remove_tree(folder)
    os.makedirs(folder)
    for path in sorted(files):
        source, target = os.path.join(workdir, path), os.path.join(folder, path)
        if files[path][0][0] == "d":
            os.makedirs(target, exist_ok=True)
        elif os.path.islink(source):
            os.symlink(_link_target(workdir, path, os.readlink(source)), target)
        elif os.path.isfile(source):
            with contextlib.suppress(FileNotFoundError):  # an editor is replacing it
                clone_file(source, target)


def _link_target(workdir: str, path: str, leads_to: str) -> str:
    """Where a link in the copy must lead. One that leaves the project reaches what it does from the workdir."""
    leaves = os.path.normpath(os.path.join(os.path.dirname(path), leads_to)).startswith("..")
    return os.path.join(workdir, os.path.dirname(path), leads_to) if leaves else leads_to


def _is_folder_output(output: str) -> bool:
    """Whether an entry of `outputs` names a folder: `results/raw` does, and `plots/*.png` does not."""
    return not any(char in output for char in "*?[") and "." not in os.path.basename(output)[1:]


def _output_paths(folder: str, outputs: Iterable[str]) -> list[str]:
    return [path for output in outputs for path in expand(f"{folder}/", output)]


def _clear_outputs(folder: str, outputs: list[str], workdir: str) -> None:
    for path in _output_paths(folder, outputs):
        if os.path.isdir(path) and not os.path.islink(path):
            remove_tree(path)
        elif os.path.lexists(path):
            os.unlink(path)
    for output in outputs:
        is_folder = _is_folder_output(output) or os.path.isdir(os.path.join(workdir, output))
        path = folder
        for part in fixed_part(output if is_folder else os.path.dirname(output)).split("/"):
            path = os.path.join(path, part)
            if os.path.islink(path):  # writing through it would reach the files of other runs
                os.unlink(path)
            os.makedirs(path, exist_ok=True)


def _link_the_rest(workdir: str, folder: str, synced: set[str], outputs: list[str]) -> None:
    """Links the node's own files, such as data or an environment, into the copy at the same relative paths."""
    old_outputs = {os.path.relpath(path, workdir) for path in _output_paths(workdir, outputs)}
    for here, subfolders, _ in os.walk(folder):
        inner = os.path.relpath(here, folder)
        if inner in old_outputs:
            subfolders.clear()
            continue
        for name in list_folder(os.path.join(workdir, inner)):
            path = os.path.normpath(os.path.join(inner, name))
            is_own = name not in _NEVER_LINKED and path not in synced and path not in old_outputs
            if is_own and not os.path.lexists(os.path.join(here, name)):
                os.symlink(os.path.join(workdir, path), os.path.join(here, name))


def _stats_in(folder: str) -> dict[str, os.stat_result | None]:
    """The copy's files by path, with None for what cannot be looked at."""
    stats = {}
    for found in walk(folder):
        if found.trouble or (found.kind == "file" and "/__pycache__/" not in f"/{found.name}"):
            try:
                stats[found.name] = None if found.trouble else os.lstat(f"{folder}/{found.name}")
            except OSError:
                stats[found.name] = None
    return stats


def _times(stats: dict[str, os.stat_result | None]) -> dict[str, int]:
    """Modification times by path. What cannot be looked at has none, and so counts as written by a cell."""
    return {path: info.st_mtime_ns if info else -1 for path, info in stats.items()}


def finished_copies(run_folder: str) -> list[str]:
    """The copies that have a record. A power cut may have left an empty one."""
    records = (f"{run_folder}/{name}" for name in sorted(list_folder(run_folder)) if name.startswith("code-"))
    return [path[:-5] for path in records if path.endswith(".json") and plain_size(path)]


def _read_record(folder: str) -> SnapshotRecord:
    record: SnapshotRecord = upgrade_snapshot_record(read_json(folder + ".json"))
    return record


def find_outputs(folder: str) -> list[Found]:
    """What a copy's `outputs` name, without the folders that could be listed."""
    globs = _read_record(folder)["outputs"] + [SHARED_FILES] * os.path.isdir(f"{folder}/{SHARED_FILES}")
    found = walk(folder, globs, prune=True) if globs else ()
    return sorted(each for each in found if each.matches and (each.trouble or each.kind != "folder"))


def strays_of(folder: str) -> list[str]:
    """Files that cells wrote in the copy, and that nothing collects."""
    from .content import known_in

    original = _read_record(folder)["files"]
    known = known_in(folder) | {found.name for found in find_outputs(folder)}
    return [
        path
        for path, time in _times(_stats_in(folder)).items()
        if original.get(path) != time and path not in known
    ]
