"""Git's ignore patterns, for a machine without git.

pathspec lets a pattern match everything below a folder, where git matches the one path and does not enter an
ignored folder. So patterns and paths both get an ending that no name contains, which only a whole path matches.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
from pathlib import Path

from pathspec import GitIgnoreSpec

_FOLDER, _FILE, _EITHER = "\0d", "\0f", "\0?"


def match_patterns(paths: list[str], lines: list[str], top: Path | None) -> dict[str, bool]:
    """The verdicts of the .gitignore files from `top` down, if it is given, and beneath those of `lines`."""
    base = _compile(lines)

    @functools.cache
    def specs_in(folder: str) -> list[tuple[str, GitIgnoreSpec]]:
        own = [(folder, _compile(_read_lines(top / folder / ".gitignore")))] if top else []
        return own + (specs_in(_parent(folder)) if folder else [("", base)])

    @functools.cache
    def verdict(path: str) -> bool | None:
        if _parent(path) and verdict(_parent(path)):
            return True
        marked = path[:-1] + _FOLDER if path.endswith("/") else path + _FILE
        found = (
            spec.check_file(_bytewise(marked[len(folder) :])).include
            for folder, spec in specs_in(_parent(path))
        )
        return next((each for each in found if each is not None), None)

    return {path: found for path in paths if (found := verdict(path)) is not None}


def _parent(path: str) -> str:
    return path[: path.rstrip("/").rfind("/") + 1]


def _read_lines(file: Path) -> list[str]:
    if file.is_symlink() or not file.is_file():
        return []
    return os.fsdecode(file.read_bytes()).removeprefix("\ufeff").split("\n")


def _bytewise(text: str) -> str:
    """For git, `?` and `[...]` match one byte."""
    return os.fsencode(text).decode("latin-1")


def _compile(lines: list[str]) -> GitIgnoreSpec:
    usable = []
    for line in map(_bytewise, lines):
        line = re.sub(r"(\\.)| +$", r"\1", line.removesuffix("\r"))
        ends_in_backslash = re.sub(r"\\.", "", line.removesuffix("/")).endswith("\\")
        if line.removeprefix("!").strip("/") and not ends_in_backslash:
            body = re.sub(r"/\*\*$", "/**/*", line.removesuffix("/"))
            marked = body + (_FOLDER if line[-1] == "/" else _EITHER)
            with contextlib.suppress(ValueError, re.error):  # a broken pattern must not cost the others
                GitIgnoreSpec.from_lines([marked])
                usable.append(marked)
    return GitIgnoreSpec.from_lines(usable)
