"""Keeps a power cut on this machine from leaving a row whose files are empty.

Flushing each collected file would be slow, and only a restart can lose one. So state/unflushed.json says
during which boot files were written, and from where in the records. After a restart those files are checked
against the sizes in their records. The records of damaged ones are removed, so that they are fetched again.
"""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TypedDict

from ...common.files import flush, read_json, remove_file, replace_file, write_json
from ...common.process_table import boot_id
from ...common.trees import plain_size, size_of_files, walk
from ...errors import RunBusyError, Say
from ...protocol.calls import NOT_KEPT
from ...runs.folder import RunFolder
from ..engine_table import Can, can
from .results import publish, records_with
from .store import Store

_CLOCK_SLACK = 3
"""What changed later than this many seconds after we wrote it is the user's own work."""
_WRITEBACK_SECONDS = 60


class _Mark(TypedDict):
    boot: str
    records: int
    outputs: int
    """The sizes of the two lists when all their files were last known to be on the disk."""


def _mark_path(run: RunFolder) -> str:
    return str(run.state / "unflushed.json")


def _flush_folder(folder: Path) -> None:
    fd = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some file systems cannot flush a folder
            flush(fd)
    finally:
        os.close(fd)


def mark_unflushed(run: RunFolder) -> None:
    """Notes from where on the records' files may not be on the disk yet. Call it before files are collected."""
    if not os.path.exists(_mark_path(run)):
        sizes = (plain_size(str(run.state / name)) or 0 for name in ("records.jsonl", "outputs.jsonl"))
        write_json(
            _mark_path(run), _Mark(boot=boot_id(), records=next(sizes), outputs=next(sizes)), durable=True
        )
        _flush_folder(run.state)


def flush_disk(run: RunFolder) -> None:
    os.sync()
    _flush_folder(run.state)  # on macOS only this empties the drive's cache


def make_durable(*runs: RunFolder) -> None:
    """Flushes runs of one project, when their files here are or will be the only copy. Call it under their locks."""
    flush_disk(runs[0])
    for run in runs:
        remove_file(_mark_path(run))


def check_after_restart(run: RunFolder, say: Say) -> None:
    """Repairs the run if this machine went down with files unflushed.

    Call it before the run is read, and without its lock. It costs one small read unless there was a restart.
    """
    mark: _Mark | None = read_json(_mark_path(run))
    if mark and mark["boot"] != boot_id() and os.access(run.state, os.W_OK):
        with contextlib.suppress(RunBusyError), run.controlled():
            if mark == read_json(_mark_path(run)):
                _repair(Store(run), mark, say)
                remove_file(_mark_path(run))


def _repair(store: Store, mark: _Mark, say: Say) -> None:
    run = store.run
    attempts, outputs = _damaged_attempts(store, mark), _damaged_outputs(run, mark)
    if outputs and not can(store.header["engine"], Can.KEEP_FILES):
        # The workers no longer have them, and any of the latest cells may have written them.
        attempts |= {each.id for each in store.records.verdicts.values() if each.offset >= mark["records"]}
    if attempts or outputs:
        # In this order, another power cut meanwhile only repeats the repair.
        write_json(str(run.state / "cursors.json"), {}, durable=True)
        run.update(finished=False, published=None, unsettled=sorted(run.info["nodes"]))
        _flush_folder(run.state)
        for name in outputs:
            remove_file(str(run.path / "outputs" / name))
        _remove_lines(run.state / "outputs.jsonl", 4, outputs)
        _remove_lines(run.state / "records.jsonl", "id", attempts)
        say(
            f"{run.name}: this machine went down before the files of {len(attempts):,} of its cells and "
            f"{len(outputs):,} of its outputs reached the disk. collect fetches them again, and resume runs "
            "the cells that no node has."
        )
    publish(Store(run))


def _changed_at(path: Path) -> float:
    """When the path last changed or, if it has gone, the nearest folder that is left."""
    while not os.path.lexists(path):
        path = path.parent
    return path.lstat().st_mtime


def _damaged_attempts(store: Store, mark: _Mark) -> set[str]:
    records = list(records_with(store, "stored"))
    latest = max((record["stored"][1] for record in records), default=0)
    damaged = set()
    for record in records:
        verdict = store.records.verdicts.get(record["cell"])
        if not verdict or verdict.id != record["id"] or verdict.offset < mark["records"]:
            continue
        if "pruned" in (store.cells[record["cell"]].past or {}):
            continue
        if record.get("pickled") == NOT_KEPT:  # its file was removed on purpose
            continue
        folder, (size, written) = store.cell_folder(record["cell"]), record["stored"]
        if size_of_files(str(folder)) < size:
            paths = [folder / found.name for found in walk(str(folder))]
            ours_until = (written if folder.exists() else latest) + _CLOCK_SLACK
            if all(_changed_at(path) <= ours_until for path in (folder, *paths)):
                damaged.add(record["id"])
    return damaged


def _damaged_outputs(run: RunFolder, mark: _Mark) -> set[str]:
    listing = run.state / "outputs.jsonl"
    if not listing.exists():
        return set()
    latest = {}
    for line in listing.read_bytes()[mark["outputs"] :].splitlines():
        with contextlib.suppress(ValueError):
            path, source, copy, signature, name = json.loads(line)
            latest[path, source, copy] = name, int(signature.split()[2]) if signature[0] == "f" else 0
    ours_until = listing.stat().st_mtime + _WRITEBACK_SECONDS
    sizes = ((name, size, run.path / "outputs" / name) for name, size in latest.values())
    return {
        name
        for name, size, path in sizes
        if (plain_size(str(path)) or 0) < size and _changed_at(path) <= ours_until
    }


def _remove_lines(path: Path, field: int | str, unwanted: set[str]) -> None:
    def kept() -> Iterator[bytes]:
        with path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError, KeyError):
                    if json.loads(line)[field] in unwanted:
                        continue
                yield line

    if unwanted:
        replace_file(str(path), kept(), durable=True)
