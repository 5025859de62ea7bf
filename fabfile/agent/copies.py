"""Removes the copies of the agent that nothing uses any more.

Each version is unpacked into a folder of its own. The home folder may be shared with machines whose processes
cannot be seen from here, so every process that imports from a copy keeps touching that copy's folder.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import time

UNUSED_SECONDS = 7 * 24 * 3600
"""Long enough that two controllers of different versions do not remove each other's copy."""
_TOUCH_SECONDS = 3600
_PLACES = ("~/.fabfleet/agent", "~/.fabfleet/helper")
"""Version 0.1 used the second."""

OWN_COPY = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def hold() -> None:
    """Marks this copy as in use, for as long as this process or a fork of it lives."""

    def start() -> None:
        _thread.start_new_thread(_keep_touching, ())

    start()
    os.register_at_fork(after_in_child=start)


def _keep_touching() -> None:
    while True:
        time.sleep(_TOUCH_SECONDS)
        with contextlib.suppress(OSError):
            os.utime(OWN_COPY)


def prune() -> None:
    """Costs a few system calls unless a copy is old. What cannot be removed now is left for a later login."""
    for place in map(os.path.expanduser, _PLACES):
        with contextlib.suppress(OSError):
            for name in os.listdir(place):
                with contextlib.suppress(OSError):
                    _remove_if_unused(os.path.join(place, name))


def _remove_if_unused(copy: str) -> None:
    if copy == OWN_COPY or os.path.islink(copy) or not _is_old(os.stat(copy).st_mtime):
        return
    from ..common import processes
    from ..common.files import remove_tree

    # Version 0.1 touches nothing, but its logins read their files, and its processes name their copy.
    files = [os.path.join(folder, name) for folder, _, names in os.walk(copy) for name in names]
    last_read = max((os.lstat(path).st_atime for path in files), default=0)
    if not _is_old(last_read):
        os.utime(copy, (last_read, last_read))
    elif processes.any_command_names("/".join(copy.split("/")[-3:])):
        os.utime(copy)
    elif _is_old(os.stat(copy).st_mtime):
        # It goes in one step, so that no login finds half a copy.
        doomed = f"{copy.partition('.removed-')[0]}.removed-{os.urandom(4).hex()}"
        os.rename(copy, doomed)
        remove_tree(doomed)


def _is_old(moment: float) -> bool:
    return moment < time.time() - UNUSED_SECONDS
