"""Raises the limits that a process inherits, where they are too low for many slots or many nodes."""

from __future__ import annotations

import contextlib
import resource

_FILES_WANTED = 16384
_MOST_ON_MACOS = 10240


def allow_more_files() -> None:
    """A running cell or a login holds three files, and macOS starts a process with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_FILES_WANTED, _MOST_ON_MACOS, hard):
        if 0 <= soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return
