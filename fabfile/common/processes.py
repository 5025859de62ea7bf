"""Starts processes, and finds and ends what they grow into, without ever touching a stranger.

A process is ours if it descends from one that we started, shares its group, or carries the mark that we
put in its environment. Linux tells this through /proc, and macOS through `ps`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import children
from .limits import allow_more_files

Identity = list[Any]
"""A pid, its start time and the boot's id. It is a list because records store it as one."""

GRACE = 3.0
"""Seconds between SIGTERM and SIGKILL."""

HAS_PROC = os.path.exists("/proc/self/stat")
_PR_SET_CHILD_SUBREAPER = 36


def new_mark() -> str:
    """A variable's name, not its value, so that marks add up when our processes are nested."""
    return "FABFLEET_MARK_" + os.urandom(8).hex()


def spawn(argv: list[str], env: Mapping[str, str], cwd: str, stdout: int, stderr: int) -> int:  # UNTYPED
    return children.spawn(argv, env, cwd, stdout, stderr).pid


def detach(argv: list[str], log: str, env: Mapping[str, str] | None = None) -> int:  # UNTYPED
    return children.detach(argv, log, env).pid


find_program = children.find_program  # UNTYPED


def exit_code(status: int) -> int:
    """As a shell reports it: 128 plus the signal for a process that was killed."""
    return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def supervise() -> None:
    """Keeps orphaned descendants as this process's children on Linux, and keeps a Mac awake meanwhile."""
    allow_more_files()
    with contextlib.suppress(ImportError, OSError, AttributeError):
        if sys.platform == "darwin":
            detach(["caffeinate", "-i", "-w", str(os.getpid())], os.devnull)
        else:
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def wake_on(*signals: int, handler: Callable[[int, Any], None]) -> int:
    """A file that turns readable when a child ends or one of `signals` comes."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    for number in signals:
        signal.signal(number, handler)
    return readable


def output_of(*argv: str, timeout: float = 10) -> str:
    """What a system program prints; nothing if it is missing or hangs."""
    import subprocess

    path = os.environ.get("PATH", "") + ":/bin:/usr/bin:/sbin:/usr/sbin"
    env = dict(os.environ, LC_ALL="C", TZ="UTC", PATH=path)
    try:
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout.decode(errors="replace")


def _read(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return b""


@functools.cache
def boot_id() -> str:
    if HAS_PROC:
        return _read("/proc/sys/kernel/random/boot_id").decode().strip()
    return output_of("sysctl", "-n", "kern.bootsessionuuid").strip()


def _stat(pid: int | str) -> list[bytes]:
    """The fields of /proc/PID/stat after the name; none if the process has ended."""
    fields = _read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return [] if fields[:1] == [b"Z"] and fields[17] == b"1" else fields


def identify(pid: int) -> list[Any]:
    """A pid with its start time and boot, which no later process can share."""
    if HAS_PROC:
        started = b"".join(_stat(pid)[19:20]).decode()
    else:
        state, _, started = (
            output_of("ps", "-o", "stat=", "-o", "lstart=", "-p", str(pid)).strip().partition(" ")
        )
        started = "" if state.startswith("Z") else started.strip()
    return [pid, started, boot_id()]


def is_alive(identity: list[Any]) -> bool:
    return bool(identity[1]) and identify(identity[0]) == identity


def _table(mark: str | None) -> Iterable[tuple[int, int, int, bool]]:
    """Pid, parent, group, and whether it carries the mark, for each live process."""
    if HAS_PROC:
        for name in os.listdir("/proc"):
            if name.isdigit() and (fields := _stat(name)):
                marked = mark is not None and b"\0" + mark.encode() in b"\0" + _read(f"/proc/{name}/environ")
                yield int(name), int(fields[1]), int(fields[2]), marked
        return
    for line in output_of("ps", "axeww", "-o", "pid=,ppid=,pgid=,stat=,command=").splitlines():
        words = line.split(None, 4)
        if len(words) == 5 and "".join(words[:3]).isdigit() and not words[3].startswith("Z"):
            is_ps = words[4].startswith("ps axeww")
            if not is_ps:
                yield int(words[0]), int(words[1]), int(words[2]), mark is not None and f" {mark}" in words[4]


def family(leaders: Iterable[int], mark: str | None) -> set[int]:
    """The live processes that belong to `leaders`, or whose environment has an entry starting with `mark`."""
    me = os.getpid()
    found = set(leaders)
    groups = found - {me}
    offspring: dict[int, list[int]] = {}
    alive = set()
    for pid, parent, group, marked in _table(mark):
        alive.add(pid)
        offspring.setdefault(parent, []).append(pid)
        if marked or group in groups:
            found.add(pid)
    unvisited = list(found)
    while unvisited:
        new = set(offspring.get(unvisited.pop(), ())) - found
        found |= new
        unvisited += new
    return (found & alive) - {me}


def send(pids: Iterable[int], number: int) -> None:
    """A negative pid means that group."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Ending:
    """Asks a family to end, and kills what is left of it after `grace`. It never waits."""

    def __init__(self, leaders: Iterable[int], mark: str | None, grace: float = GRACE) -> None:
        self._leaders = list(leaders)
        self._mark = mark
        self._kill_at = time.monotonic() + grace
        members = family(self._leaders, mark)
        # Remembered, since a child is no longer found through a parent that has ended.
        self._known = [identify(pid) for pid in members]
        self._over = not members
        send(members, signal.SIGTERM)

    def is_over(self) -> bool:
        if not self._over:
            self._known = [identity for identity in self._known if is_alive(identity)]
            members = family([*self._leaders, *(identity[0] for identity in self._known)], self._mark)
            overdue = time.monotonic() - self._kill_at
            if overdue >= 0:
                send(members, signal.SIGKILL)
            self._over = not members or overdue > 10  # a process stuck in the kernel outlasts any signal
        return self._over


def end_family(leaders: Iterable[int], mark: str | None, grace: float = GRACE) -> None:
    """Returns once the family has gone."""
    ending = Ending(leaders, mark, grace)
    pause = 0.002
    while not ending.is_over():
        time.sleep(pause)
        pause = min(0.05, pause * 2)
