"""A working folder that serves one cell after another. After each, what the cell made is moved out of it."""

from __future__ import annotations

import contextlib
import itertools
import os
import stat
import time
from collections.abc import Iterable
from typing import NamedTuple

from ...common.alarm import Alarm
from ...common.environment import copy_variables
from ...common.files import clone_file, remove_file, remove_tree
from ...common.trees import is_folder, shown_name, walk
from ...protocol.function import SHARED_FILES
from ...protocol.uses import REPORT_VARIABLE
from .layout import FOLDER, FolderEntries, FolderEntry, Layout, is_private
from .moving import make_links_relative, move, same_content, share_repeats
from .watch import Mark, mark_of, names_in

_NAME = "project"
_ABOVE = ".."
"""The folder around the working folder, which is the cell's own too."""


class Left(NamedTuple):
    """What a cell left in its folder."""

    has_files: bool = False
    note: str = ""
    must_repeat: bool = False
    """Whether other cells may have changed its result, and will not the next time."""
    names: tuple[str, ...] = ()
    """The files and folders that were moved away, without their paths."""


class CellFolder:
    def __init__(self, layout: Layout, place: str) -> None:
        self.layout = layout
        self.path = f"{place}/{_NAME}"
        self.report = f"{place}.used"
        """Where the children of a worker that runs here say what they use."""
        self.is_spoiled = False
        """Whether it could not be put back as it was, so that no further cell may use it."""
        self.has_lost_imports = False
        """Whether a call has changed, and so taken with it, a file that its worker's imports made."""
        self._cwd = ""
        self._planned: FolderEntries = {}
        self._inside: dict[str, list[str]] = {}
        """By folder, its planned paths."""
        self._entries: FolderEntries = {}
        self._marks: dict[str, Mark | None] = {}
        self._entered: tuple[dict[str, str], dict[str, str]] | None = None
        self._began = 0
        self._is_watched = True
        self._searched = -1
        """The alarm's count at the last search."""

    def prepare(self, cwd: str) -> None:
        """Brings the folder up to date before a cell. `cwd` is where the cell runs, from the project's root."""
        self._cwd = "" if cwd == "." or (cwd := os.path.normpath(cwd)) == "." else cwd
        self.layout.refresh(self._cwd)
        self._began = self.layout.clock
        if self._planned is not self.layout.entries:
            self.is_spoiled = True
            os.makedirs(self.path, exist_ok=True)
            if self._marks:
                self._take(self._spare_folder(), is_ok=False)
            old, self._planned = self._planned, self.layout.entries
            changed = [path for path in {**old, **self._planned} if old.get(path) != self._planned.get(path)]
            for path in filter(old.__contains__, changed):
                self._remove(path)
            self._entries.update(self._planned)
            self._inside = {}
            for path in self._planned:
                self._inside.setdefault(path.rpartition("/")[0], []).append(path)
            self._restore([*changed, _ABOVE])
            self.is_spoiled = False

    def enter(self, env: dict[str, str]) -> dict[str, str]:
        """The environment of a process that starts here."""
        if not self._entered or self._entered[0] is not env:
            self._entered = env, {**copy_variables(self.path, env), REPORT_VARIABLE: self.report}
        return {**env, **self._entered[1], "PWD": f"{self.path}/{self._cwd}".rstrip("/")}

    def begin_batch(self) -> list[str] | None:
        """The paths that a worker must look at after each of several calls, or None if the alarm tells it."""
        if self._is_watched:
            self.layout.alarm.listeners.add(self)
            return None
        return [os.path.relpath(f"{self.path}/{path}", f"{self.path}/{self._cwd}") for path in self._marks]

    def keep_imports(self) -> None:
        """Keeps the files that a worker made while it imported its function, for all of its calls."""
        for path in self._search()[0]:
            inside = walk(full) if is_folder(full := f"{self.path}/{path}") else ()
            for each in (path, *(f"{path}/{found.name}" for found in inside)):
                self._entries[each] = FolderEntry("folder" if is_folder(f"{self.path}/{each}") else "kept")
        self._restore(self._entries)

    def forget_imports(self) -> None:
        self.has_lost_imports, self._searched = False, -1
        for path in [path for path, entry in self._entries.items() if entry != self._planned.get(path)]:
            del self._entries[path]
            self._marks.pop(path, None)
            self._marks[os.path.dirname(path)] = None
            if planned := self._planned.get(path):
                self._entries[path] = planned
                self._marks.update({} if "link" in planned.kind else {path: None})
        self._marks = {p: mark for p, mark in self._marks.items() if p == _ABOVE or p in self._entries}

    def finish(self, out: str, seconds: float, *, is_ok: bool, may_share: bool) -> Left:
        """Moves what the cell has made to `out`. With `may_share`, what many cells make comes home only once."""
        self.layout.alarm.listeners.discard(self)
        self.layout.look_for_writes(seconds)
        note, must_repeat = self._shared_writes(is_ok) if self.layout.written else ("", False)
        if self._is_watched and self._searched == self.layout.alarm.rings():
            return Left(False, note, must_repeat)
        try:
            left = self._take(out, is_ok=is_ok, may_share=may_share)
        except OSError as error:
            self.is_spoiled = True
            return Left(True, f"some of its files are still in {self.path}: {error.strerror}", must_repeat)
        return left._replace(note=note or left.note, must_repeat=must_repeat or left.must_repeat)

    def empty(self) -> None:
        """Clears out what belongs to no one cell. Those files are collected among the outputs."""
        self.forget_imports()
        self._take(self._spare_folder(), is_ok=False)

    def _spare_folder(self) -> str:
        return f"{self.layout.copy}/{SHARED_FILES}/worker-{os.urandom(4).hex()}"

    def _shared_writes(self, is_ok: bool) -> tuple[str, bool]:
        """A note about writes to shared files that may have reached the cell, and whether a repeat would be safe."""
        layout = self.layout
        if paths := [path for path, clock in layout.changes.items() if clock > self._began]:
            layout.refresh(self._cwd)
            mended = [p for p in paths if is_private(layout.entries, p) and not is_private(self._planned, p)]
            name = shown_name((mended or paths)[0])
            return f"{name}, which all cells on its node share, was written while it ran", bool(mended)
        for path, how in layout.written.items():
            if how == "changed" and path in self._planned:
                return f"the node's {shown_name(path)} was overwritten in this round, before it began", False
            if how == "made" and not is_ok and is_private(self._planned, path):
                return (
                    f"{shown_name(path)} came to the node in this round, so it is hidden until resume",
                    False,
                )
        return "", False

    def _search(self) -> tuple[list[str], list[str]]:
        """The paths that a cell has made or changed, and those that must then be put back."""
        made: list[str] = []
        self._searched = self.layout.alarm.rings()
        changed = [path for path, mark in self._marks.items() if mark_of(f"{self.path}/{path}") != mark]
        for path in sorted(changed):
            if path in made or any(path.startswith(f"{each}/") for each in made):
                continue
            full, entry = f"{self.path}/{path}", self._entries.get(path, FOLDER)
            if entry.kind != "folder" or not is_folder(full):
                made += [path] if os.path.lexists(full) else []
                self.has_lost_imports = self.has_lost_imports or entry.kind == "kept"
                continue
            os.chmod(full, stat.S_IMODE(os.stat(full).st_mode) | 0o700)
            inside = (os.path.join(path, name) for name in names_in(full))
            made += [each for each in inside if not self._is_ours(each)]
        return made, [*changed, *(each for path in changed for each in self._inside.get(path, ()))]

    def _is_ours(self, path: str) -> bool:
        """Whether the path is one that we put here. Changes to folders and copies are told by their marks."""
        entry, full = self._entries.get(path), f"{self.path}/{path}"
        if entry and entry.kind == "link":
            return os.path.islink(full) and os.readlink(full) == entry.leads_to
        if entry and entry.kind == "hard link":
            now = mark_of(full, follow=True)
            return bool(now and entry.version and now[2] == entry.version[2])
        return bool(entry) or path == f"{_ABOVE}/{_NAME}"

    def _take(self, out: str, *, is_ok: bool, may_share: bool = True) -> Left:
        made, stale = self._search()
        clashes = [clash for path in made if (clash := self._take_outputs(path, is_ok))]
        has_files, shared = False, []
        for path in made:
            full = f"{self.path}/{path}"
            if is_folder(full) and all(found.kind == "folder" for found in walk(full)):
                remove_tree(full)
            elif os.path.lexists(full):
                name = path.removeprefix(f"{_ABOVE}/").removeprefix(f"{self._cwd}/")
                make_links_relative(full, self.path)
                moved, has_files = move(full, out, name), True
                shared += share_repeats(out, moved, self.layout.copy, may_share)
        self._restore(stale)
        if clashes:
            # Another attempt would append to the other outputs a second time.
            must_repeat = not any(map(self.layout.is_output, self._planned))
            note = f"another cell made the output {shown_name(clashes[0])} too, so this one's is in its own folder"
            return Left(True, note, must_repeat)
        advice = "is the same in other cells, and is kept once. If it is a download, make it in project.setup"
        note = f"its {shown_name(shared[0])} {advice}" if shared else ""
        return Left(has_files, note, names=tuple(map(os.path.basename, made)))

    def _take_outputs(self, top: str, is_ok: bool) -> str | None:
        """Moves what matches `outputs` into the copy. Returns a path that another cell has written there."""
        layout, clash = self.layout, None
        if not layout.outputs:
            return None
        inside = walk(full) if is_folder(full := f"{self.path}/{top}") else None
        paths = [f"{top}/{found.name}" for found in inside if found.kind != "folder"] if inside else [top]
        for path in filter(layout.is_output, paths):
            source, target = f"{self.path}/{path}", f"{layout.copy}/{path}"
            is_taken = os.path.lexists(target) and not ({path, top} & self._entries.keys())
            if is_taken and not same_content(source, target):
                layout.note_written(clash := path, "output")
                continue
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.replace(source, target)
            layout.note_own_write(os.path.dirname(path))
            if not is_ok:  # so that its next attempt writes the same file
                layout.note_written(path, "output")
        return clash

    def _remove(self, path: str) -> None:
        full = f"{self.path}/{path}"
        self._entries.pop(path, None)
        self._marks.pop(path, None)
        remove_tree(full) if is_folder(full) else remove_file(full)

    def _restore(self, paths: Iterable[str]) -> None:
        """Makes the paths that are missing, and records their marks."""
        paths = sorted({each for path in paths for each in (path, os.path.dirname(path))})
        for path in paths:
            entry, full = self._entries.get(path), f"{self.path}/{path}"
            if not entry or os.path.lexists(full):
                continue
            if entry.kind == "folder":
                os.makedirs(full)
            elif entry.kind == "copy":
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    clone_file(f"{self.layout.copy}/{path}", full)
            elif entry.kind == "link":
                os.symlink(entry.leads_to, full)
            elif entry.kind == "hard link":
                try:
                    os.link(f"{self.layout.copy}/{path}", full)
                except OSError:  # it is on another disk, or another account's
                    os.symlink(f"{self.layout.copy}/{path}", full)
        earlier = (time.time() - 10,) * 2  # a disk's clock moves in steps, so a change might leave no mark
        kinds = {
            path: self._entries.get(path, FOLDER).kind
            for path in paths
            if path in (_ABOVE, "") or path in self._entries
        }
        folders = [f"{self.path}/{path}" for path, kind in kinds.items() if kind == "folder"]
        for folder in folders:
            os.utime(folder, earlier)
        self._marks.update(
            {p: mark_of(f"{self.path}/{p}") for p, kind in kinds.items() if "link" not in kind}
        )
        self._is_watched = self._is_watched and self.layout.alarm.watch(folders)


class CellFolders:
    """The working folders of one pool. They lie beside the copy of the code, and go when the pool ends."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[str, int], Layout] = {}
        self.alarm = Alarm()
        self.free: list[CellFolder] = []
        self._names = (f"{os.urandom(3).hex()}{count}" for count in itertools.count())

    def take(self, copy: str, round: int) -> CellFolder:
        if not (layout := self._layouts.get((copy, round))):
            while self.free:  # they have earlier code
                self.remove_one()
            layout = self._layouts[copy, round] = Layout(copy, round, self.alarm)
        for folder in reversed(self.free):
            if folder.layout is layout:
                self.free.remove(folder)
                return folder
        return CellFolder(layout, f"{copy}.cells/{next(self._names)}")

    def give_back(self, folder: CellFolder, *, had_worker: bool = False) -> None:
        with contextlib.suppress(OSError):
            if had_worker and not folder.is_spoiled:
                folder.empty()
            self.free += [] if folder.is_spoiled else [folder]

    def remove_one(self) -> None:
        folder = self.free.pop()
        with contextlib.suppress(OSError):
            folder.empty()
            remove_tree(os.path.dirname(folder.path))
            remove_file(folder.report)
