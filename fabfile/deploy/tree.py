"""Which of the project's files go to the nodes."""

from __future__ import annotations

import functools
import glob
import hashlib
import json
import os
import stat
from collections.abc import Callable, Iterable
from pathlib import Path

from ..config.text import read_text
from ..errors import InputError
from ..inventory.inventory import Inventory

_NEVER = {".git", ".fabfleet", "__pycache__", ".DS_Store"}
_NOT_AT_THE_TOP = {"results", "logs"}

_Rule = tuple[str, Callable[[str], bool | None]]
"""The folder that an ignore file stands in, and its verdict on a path below it, if it has one."""


class Tree:
    """`entries` maps paths to signatures (see agent/deploy/mirror.py), with each folder before its contents."""

    def __init__(self, inventory: Inventory, also: Iterable[str] = ()) -> None:
        project = inventory.project
        self.root = project.root
        self.entries: dict[str, str] = {}
        self.left_out: list[str] = []
        keys = filter(None, [inventory.ssh.identity, *(node.identity for node in inventory.nodes.values())])
        self._private = {project.relative(Path(key)) for key in set(keys)}
        self._excluded = [_rule("", project.exclude, "project.exclude")] if project.exclude else []
        self._walk("", [], forced=False)
        for pattern in [*project.include, *map(glob.escape, also)]:
            self._include(pattern.strip("/"))
        self.left_out = [path for path in self.left_out if path.rstrip("/") not in self.entries]

    @functools.cached_property
    def digest(self) -> str:
        """Changes whenever a file may have. It reads no file's contents."""
        return hashlib.sha256(json.dumps(self.entries, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def files(self) -> list[str]:
        return [path for path, signature in self.entries.items() if signature[0] == "f"]

    def size_of(self, path: str) -> int:
        return int(self.entries[path].split()[2])

    def hash_of(self, paths: Iterable[str]) -> str:
        """A hash of these entries' names and contents."""
        total = hashlib.sha256()
        for path in sorted(paths):
            signature = self.entries[path]
            total.update(os.fsencode(f"{path}\0{self.size_of(path) if signature[0] == 'f' else signature}\0"))
            if signature[0] == "f":
                with open(os.path.join(self.root, path), "rb") as file:
                    while chunk := file.read(2**20):
                        total.update(chunk)
        return total.hexdigest()[:16]

    def _walk(self, folder: str, rules: list[_Rule], forced: bool) -> None:
        with os.scandir(os.path.join(self.root, folder)) as listing:
            children = sorted(listing, key=lambda child: child.name)
        if not forced and any(child.name == ".gitignore" and child.is_file() for child in children):
            label = folder + ".gitignore"
            rules = [_rule(folder, read_text(self.root / label, label).split("\n"), label), *rules]
        for child in children:
            path = folder + child.name
            if child.name in _NEVER:
                continue
            is_folder = child.is_dir(follow_symlinks=False)
            shown = path + "/" if is_folder else path
            is_output = path in _NOT_AT_THE_TOP and child.is_dir()
            by_default = not forced and (is_output or (is_folder and _belongs_to_a_machine(child.path)))
            if by_default or path in self._private or self._is_ignored(shown, [*self._excluded, *rules]):
                self.left_out.append(shown)
            elif self._add(path) and is_folder:
                self._walk(shown, rules, forced)

    @staticmethod
    def _is_ignored(path: str, rules: list[_Rule]) -> bool:
        for folder, judge in rules:
            verdict = judge(path[len(folder) :])
            if verdict is not None:
                return verdict
        return False

    def _add(self, path: str) -> bool:
        full = f"{self.root}/{path}"
        try:
            info = os.lstat(full)
        except FileNotFoundError:
            return False
        mode = info.st_mode & 0o777
        if stat.S_ISREG(info.st_mode):
            self.entries[path] = f"f {mode} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
        elif stat.S_ISDIR(info.st_mode):
            self.entries[path] = f"d {mode}"
        elif stat.S_ISLNK(info.st_mode):
            self.entries[path] = "l " + os.readlink(full)
        return path in self.entries

    def _include(self, pattern: str) -> None:
        for match in sorted(glob.glob(pattern, root_dir=self.root, recursive=True)):
            path = Path(os.path.normpath(match))
            if ".." in path.parts:
                raise InputError(f"project.include: {pattern} lies outside the project")
            parents = [str(parent) for parent in reversed(path.parents[:-1])]
            for parent in parents:
                if self.entries.get(parent, "l")[0] == "l":  # an included file is sent even through a link
                    self.entries[parent] = f"d {os.stat(self.root / parent).st_mode & 0o777}"
            if self._add(str(path)) and self.entries[str(path)][0] == "d":
                self._walk(f"{path}/", [], forced=True)


def _belongs_to_a_machine(folder: str) -> bool:
    """A virtual or conda environment, or a local node's workdir."""
    signs = ("pyvenv.cfg", "conda-meta", ".fabfleet/sync.lock")
    return any(os.path.exists(f"{folder}/{sign}") for sign in signs)


def _rule(folder: str, lines: list[str], label: str) -> _Rule:
    from pathspec import GitIgnoreSpec

    try:
        spec = GitIgnoreSpec.from_lines(lines)
    except ValueError as error:
        raise InputError(f"{label}: {error}") from None
    return folder, lambda path: spec.check_file(path).include
