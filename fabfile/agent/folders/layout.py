"""Decides what a cell's folder holds of a run's copy of the code and of the node's own files.

Programs that walk a folder do not follow the links in it. So each tree of files is either made anew as a whole, with
copies of its small files and hard links to the rest, or is one link at its top. A linked path that changes while
cells run is listed in written-ROUND.jsonl, and is private for the rest of the round.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import stat
from typing import Literal, NamedTuple

from ...common.alarm import Alarm
from ...common.files import free_bytes, read_chunks, read_json
from ...common.trees import fixed_part, matches
from ...protocol.deploy import SnapshotRecord
from .watch import Budget, Change, Mark, Watch, mark_from, may_be_data, names_in

_MOST_ENTRIES = {False: 5000, True: 1000}
"""How many entries a folder may have of the project (False), and of the node's own files (True)."""
_LARGEST_TREE = 20_000
"""The limit for a tree that cells run in, or are known to write to."""
_MOST_COPIES, _COPIED_BYTES = 200, 2**24
_LIKELY_SAVES, _BYTES_OF_SAVES = r"(?i)ckpt|checkpoint|best|last|latest", 2**28
"""Training scripts overwrite files with such names, so larger ones of those are copied too."""
_LARGEST_COPY = 2**31


class FolderEntry(NamedTuple):
    kind: Literal["folder", "copy", "hard link", "link", "kept"]
    """`kept` is a file that a warm worker made when it imported its function."""
    leads_to: str = ""
    version: Mark | None = None
    """The mark of the file's original."""


FOLDER = FolderEntry("folder")
FolderEntries = dict[str, FolderEntry]
"""By path, with each folder before its contents."""


def is_private(entries: FolderEntries, path: str) -> bool:
    """Whether a write to this path stays in a folder that has these entries."""
    while path not in entries:
        path = os.path.dirname(path)
    return entries[path].kind not in ("link", "hard link")


class _Tree(NamedTuple):
    """A file or folder in the project's root, or one of the node's own further down."""

    top: str
    is_nodes: bool
    entries: FolderEntries
    inner: list[str]
    """The node's own files and folders within it."""


class Layout:
    def __init__(self, copy: str, round: int = 0, alarm: Alarm | None = None) -> None:
        self.copy, self.alarm = copy, alarm or Alarm()
        record: SnapshotRecord = read_json(copy + ".json", {"outputs": [], "files": {}})
        self.outputs, self._frozen = record["outputs"], record["files"]
        self.entries: FolderEntries = {}
        """What each cell's folder should hold. It is replaced whole when it changes."""
        self.changes: dict[str, int] = {}
        """For each shared path that has been written, the value of `clock` after the latest write."""
        self.clock = 0
        self.written: dict[str, Change | Literal["output"]] = {}
        """What happened first to each such path, in any pool of the round."""
        self._looked: int | None = None
        """The alarm's count at the last look, if it watches all that is shared."""
        self._list = os.path.join(os.path.dirname(copy), f"written-{round}.jsonl")
        self._cwds: set[str] = set()
        self._watch = Watch(copy, self.is_output)
        self._is_stale = self._must_scan = True
        self._looks, self._scans = Budget(), Budget()

    def is_output(self, path: str) -> bool:
        return bool(self.outputs) and matches(self.outputs, path)

    def refresh(self, cwd: str) -> None:
        """Brings `entries` up to date before a cell starts in the folder `cwd`."""
        if cwd not in self._cwds:
            self._cwds.add(cwd)
            self._must_scan = True
        if self._must_scan or (self._is_stale and self._scans.allows()):
            # Take the changes first, or the scan would forget what running cells have written.
            self._take_changes(everywhere=True)
            with self._scans.spent():
                self._scan()
            self._is_stale = self._must_scan = False

    def note_written(self, path: str, how: Change | Literal["output"]) -> None:
        """Records a write to a shared path. From now on it is linked if it is an output, and otherwise private."""
        if path not in self.written:
            self.written[path], self._must_scan = how, True
            with contextlib.suppress(OSError), open(self._list, "a") as file:
                file.write(json.dumps([path, how]) + "\n")

    def note_own_write(self, folder: str) -> None:
        """Records that the pool has moved an output into this folder, which saves listing it."""
        self._watch.accept(folder)

    def look_for_writes(self, cell_seconds: float) -> None:
        if self._looked == (rings := self.alarm.rings()):
            return
        if self._looks.allows(cell_seconds):
            self._looked = None if self._looked is None else rings
            with self._looks.spent():
                self._take_changes(everywhere=True)
        elif self.written:
            self._take_changes(everywhere=False)

    def _take_changes(self, *, everywhere: bool) -> None:
        for path, how in self._watch.changes(None if everywhere else self.written):
            if self._is_nodes(path) and is_private(self.entries, path):
                self._is_stale = True  # no cell reaches the original, so somebody else has changed it
            else:
                self.clock += 1
                self.changes[path] = self.clock
                self.note_written(path, how)

    def _is_nodes(self, path: str) -> bool:
        return not os.path.realpath(f"{self.copy}/{path}").startswith(os.path.realpath(self.copy) + "/")

    def _scan(self) -> None:
        with contextlib.suppress(OSError):
            for line in b"".join(read_chunks(self._list)).splitlines():
                with contextlib.suppress(ValueError, TypeError):  # On NFS, two machines' lines may overlap.
                    self.written.update([json.loads(line)])
        self._watch = Watch(self.copy, self.is_output)
        entries, linked, rooms = {"": FOLDER}, [], _Rooms(self.copy)
        trees = [self._tree(name, False) for name in self._watch.add_folder("")]
        while trees:
            inner = []
            for tree in sorted(trees, key=lambda tree: (not self._is_wanted(tree.top), len(tree.entries))):
                if (taken := self._fitted(tree, rooms)) is not None:
                    entries.update(taken)
                    inner += [self._tree(path, True) for path in tree.inner]
                else:
                    entries[tree.top] = self._link(tree.top)
                    linked.append(tree.top)
            trees = inner
        for output in self.outputs:
            if fixed_part(output) == output and entries.get(os.path.dirname(output)) == FOLDER:
                entries.setdefault(output, self._link(output))
        rooms.copy_small_files(entries)
        for path, entry in entries.items():
            if entry.version and not (entry.kind == "copy" and path in self._frozen):
                self._watch.add_file(path, entry.version)
        self._watch.add_trees([*(path for path, how in self.written.items() if how == "made"), *linked])
        files = (entry.leads_to for entry in entries.values() if entry.leads_to and entry.version)
        self._looked = -1 if self.alarm.watch([*self._watch.folders, *files]) else None
        if entries != self.entries:
            self.entries = entries

    def _link(self, path: str) -> FolderEntry:
        return FolderEntry("link", f"{self.copy}/{path}")

    def _is_wanted(self, top: str) -> bool:
        """Whether cells run in this tree, or have written something there that is no output."""
        paths = (*self._cwds, *(path for path, how in self.written.items() if how != "output"))
        return any(f"{path}/".startswith(f"{top}/") for path in paths)

    def _tree(self, top: str, is_nodes: bool) -> _Tree:
        """Lists a tree, with hard links for all its files. The listing stops once it is too long."""
        source = f"{self.copy}/{top}"
        is_nodes = is_nodes or (os.path.islink(source) and os.path.isabs(os.readlink(source)))
        most = _LARGEST_TREE if self._is_wanted(top) else _MOST_ENTRIES[is_nodes]
        tree, waiting = _Tree(top, is_nodes, {}, []), [top]
        while waiting and len(tree.entries) <= most:
            path = waiting.pop()
            if entry := self._entry(path, tree):
                tree.entries[path] = entry
                if entry == FOLDER:
                    waiting += [f"{path}/{name}" for name in names_in(f"{self.copy}/{path}", most + 1)]
        return tree

    def _entry(self, path: str, tree: _Tree) -> FolderEntry | None:
        source, how = f"{self.copy}/{path}", self.written.get(path)
        if self.is_output(path):
            return self._link(path) if how or path in map(fixed_part, self.outputs) else None
        try:
            info = os.stat(source, follow_symlinks=tree.is_nodes and path == tree.top)
            if stat.S_ISLNK(info.st_mode) and not tree.is_nodes:
                if not os.path.isabs(leads_to := os.readlink(source)):
                    return FolderEntry("link", leads_to)
                tree.inner.append(path)
                return None
        except OSError:
            return self._link(path)
        if how == "made" or not (tree.is_nodes or path in self._frozen or stat.S_ISDIR(info.st_mode)):
            return None  # a cell made it while this place was shared
        if stat.S_ISDIR(info.st_mode):
            return FOLDER if may_be_data(source) else self._link(path)
        return (
            FolderEntry("hard link", version=mark_from(info))
            if stat.S_ISREG(info.st_mode)
            else self._link(path)
        )

    def _fitted(self, tree: _Tree, rooms: _Rooms) -> FolderEntries | None:
        """The entries that a tree gets within the limits, or None if it must be one link."""
        is_wanted, entries = self._is_wanted(tree.top), tree.entries
        is_for_outputs = any(output.startswith(f"{tree.top}/") for output in self.outputs) and all(
            entry == FOLDER or self.is_output(path) for path, entry in entries.items()
        )
        room = _LARGEST_TREE if is_wanted else rooms.entries[tree.is_nodes]
        if entries.get(tree.top) == FOLDER and (len(entries) > room or (is_for_outputs and not is_wanted)):
            return None
        files = {path: entry.version for path, entry in entries.items() if entry.version}
        copies = {p for p, mark in files.items() if p in self.written and mark[1] <= _LARGEST_COPY}
        if tree.is_nodes:
            # A hard link would change the file's ctime, and a program looks for libraries beside its real place.
            plain = {p: mark[1] for p, mark in files.items() if not os.access(f"{self.copy}/{p}", os.X_OK)}
            if rooms.take(
                {p: size for p, size in plain.items() if p not in copies}, len(plain) == len(files)
            ):
                copies.update(files)
            elif tree.top in files and not copies:
                return {tree.top: self._link(tree.top)._replace(version=files[tree.top])}
            elif not is_wanted:
                return None
        rooms.entries[tree.is_nodes] -= 0 if is_wanted else len(entries)
        for path in (path for path, entry in entries.items() if entry == FOLDER):
            self._watch.add_folder(path)
        return {
            path: entry._replace(kind="copy") if path in copies else entry for path, entry in entries.items()
        }


class _Rooms:
    """What is left of the limits, while a layout is made."""

    def __init__(self, copy: str) -> None:
        self.entries = dict(_MOST_ENTRIES)
        self._bytes, self._bytes_of_saves = _COPIED_BYTES, min(_BYTES_OF_SAVES, free_bytes(copy) // 200)

    def take(self, sizes: dict[str, int], is_allowed: bool) -> bool:
        """Takes room for copies of all these files, and says whether there was enough."""
        saves = sum(size for path, size in sizes.items() if size > 2**20 and re.search(_LIKELY_SAVES, path))
        others = sum(sizes.values()) - saves
        if fits := is_allowed and saves <= self._bytes_of_saves and others <= self._bytes:
            self._bytes_of_saves, self._bytes = self._bytes_of_saves - saves, self._bytes - others
        return fits

    def copy_small_files(self, entries: FolderEntries) -> None:
        """Turns the smallest hard links into copies. Source code comes last, since cells seldom write it."""
        sizes = {
            path: each.version[1]
            for path, each in entries.items()
            if each.kind == "hard link" and each.version
        }
        self._bytes = _COPIED_BYTES
        for path in sorted(sizes, key=lambda path: (path.endswith(".py"), sizes[path]))[:_MOST_COPIES]:
            if self.take({path: sizes[path]}, True):
                entries[path] = entries[path]._replace(kind="copy")
