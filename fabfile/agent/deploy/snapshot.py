"""A run's own copy of the code, so that later edits and syncs do not reach it."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable, Iterator

from ...common.files import list_folder, read_json, remove_tree, write_json
from ...common.name_clashes import refuse_name_clashes
from ...protocol.deploy.snapshot import CopySnapshot, SnapshotRecord, UnpackSnapshot
from ...protocol.request import handles
from ..session import Session
from .mirror import SyncedFile, lock_workdir, read_manifest

_NEVER_LINKED = {".fabfleet", "__pycache__"}


@handles(CopySnapshot)
def copy_synced(session: Session, folder: str, digest: str | None, outputs: list[str]) -> bool:
    folder = os.path.join(session.state, folder)
    if os.path.exists(folder + ".json"):
        return True
    with lock_workdir(session):
        manifest = read_manifest(session)
        if digest not in (None, manifest["digest"]):
            return False
        remove_tree(folder)
        os.makedirs(folder)
        _copy(session.workdir, folder, manifest["files"])
        complete(folder, outputs, session.workdir, set(manifest["files"]))
    return True


@handles(UnpackSnapshot)
def unpack_sent(session: Session, folder: str, outputs: list[str]) -> None:
    folder = os.path.join(session.state, folder)
    with lock_workdir(session):
        synced = set(read_manifest(session)["files"])
        unpack_into(folder, session.wire.receive_stream())
        complete(folder, outputs, session.workdir, synced)


def unpack_into(folder: str, archive: Iterator[bytes]) -> None:
    from .archive import unpack_stream

    remove_tree(folder)
    os.makedirs(folder)
    refuse_name_clashes(unpack_stream(archive, folder), folder, "the node")


def complete(folder: str, outputs: list[str], workdir: str | None, synced: set[str]) -> None:
    """Empties the outputs, links the node's own files, and marks the copy as whole."""
    _clear_outputs(folder, outputs, workdir or folder)
    if workdir:
        _link_the_rest(workdir, folder, synced, outputs)
    write_json(folder + ".json", SnapshotRecord(outputs=outputs, files=_files_in(folder)))


def _copy(workdir: str, folder: str, files: dict[str, SyncedFile]) -> None:
    for path in sorted(files):
        source, target = os.path.join(workdir, path), os.path.join(folder, path)
        if files[path][0][0] == "d":
            os.makedirs(target, exist_ok=True)
        elif os.path.islink(source):
            leads_to = os.readlink(source)
            leaves = os.path.normpath(os.path.join(os.path.dirname(path), leads_to)).startswith("..")
            os.symlink(source if leaves else leads_to, target)
        elif os.path.isfile(source):
            shutil.copy2(source, target)


def is_folder_output(output: str) -> bool:
    """`results/raw` is a folder. `summary.csv` and `plots/*.png` are files."""
    return not any(char in output for char in "*?[") and "." not in os.path.basename(output)[1:]


def output_paths(folder: str, outputs: Iterable[str]) -> list[str]:
    import glob

    root = glob.escape(folder)
    return [path for output in outputs for path in glob.glob(f"{root}/{output}", recursive=True)]


def _clear_outputs(folder: str, outputs: list[str], workdir: str) -> None:
    for path in output_paths(folder, outputs):
        if os.path.isdir(path) and not os.path.islink(path):
            remove_tree(path)
        elif os.path.lexists(path):
            os.unlink(path)
    for output in outputs:
        is_folder = is_folder_output(output) or os.path.isdir(os.path.join(workdir, output))
        path = folder
        for part in output.split("/")[: None if is_folder else -1]:
            if any(char in part for char in "*?["):
                break
            path = os.path.join(path, part)
            if os.path.islink(path):  # writing through it would reach the files of other runs
                os.unlink(path)
            os.makedirs(path, exist_ok=True)


def _link_the_rest(workdir: str, folder: str, synced: set[str], outputs: list[str]) -> None:
    """The node's own files (data, an environment) appear at the same relative paths."""
    old_outputs = {os.path.relpath(path, workdir) for path in output_paths(workdir, outputs)}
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


def _files_in(folder: str) -> dict[str, int]:
    """Modification times by path."""
    paths = (os.path.join(here, name) for here, _, names in os.walk(folder) for name in names)
    return {
        path[len(folder) + 1 :]: os.lstat(path).st_mtime_ns
        for path in paths
        if "/__pycache__/" not in path and not os.path.islink(path)
    }


def finished_copies(run_folder: str) -> list[str]:
    names = sorted(list_folder(run_folder))
    return [os.path.join(run_folder, n[:-5]) for n in names if n.startswith("code-") and n.endswith(".json")]


def _read_record(folder: str) -> SnapshotRecord:
    record: SnapshotRecord = read_json(folder + ".json")
    return record


def outputs_of(folder: str) -> list[str]:
    """The paths, within a copy, of the files that its `outputs` name."""
    found = []
    for path in output_paths(folder, _read_record(folder)["outputs"]):
        found += [os.path.join(here, name) for here, _, names in os.walk(path) for name in names]
        found += [path] if os.path.isfile(path) else []
    return sorted({path[len(folder) + 1 :] for path in found})


def strays_of(folder: str) -> list[str]:
    """Files that cells wrote in the copy, and that nothing collects."""
    original, outputs = _read_record(folder)["files"], set(outputs_of(folder))
    return [
        path for path, time in _files_in(folder).items() if original.get(path) != time and path not in outputs
    ]
