"""One attempt at one cell: its process, its log, its time limit, and how it ended."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import resource
import signal
import stat
import sys
import time
from typing import TYPE_CHECKING

from ...common import children, processes
from ...common.environment import fill_command
from ...common.files import free_bytes, remove_file, remove_tree
from ...common.parent_files import OWN_SUFFIX, after_copying
from ...common.trees import is_folder
from ...common.wire import write_all
from ...protocol.journal import AttemptDetails, FileSettings, Status, add_note, grace_of
from ...protocol.uses import REPORT_VARIABLE, id_of, take_report
from ..folders.cell_folder import CellFolder, CellFolders, Left
from . import stacks
from .background import ExitTime, note_size
from .cell_setup import CellSetup
from .journal import DISK_FULL
from .output import Stdout, WarningCount, read_result_file

if TYPE_CHECKING:
    from .halting import MetricWatch

DISK_FULL_BELOW = 2**16

_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
LONG_SECONDS = 1.0
"""Seconds from which a cell is worth a search for escaped processes, and a flush of its files."""
_WORTH_A_THREAD = 0.1
"""Seconds from which the cost of a thread that waits for a cell's exit does not show."""
_STACK_SECONDS = 2
_SHUTDOWN_CODES = (128 + signal.SIGTERM, 128 + signal.SIGKILL)

Conclusion = tuple[Status, AttemptDetails]


class Attempt:
    watch: MetricWatch | None = None
    """The pool sets it if the cell's file has `stop_if` or `halving`."""
    has_had_sigterm = False
    """Whether Slurm has sent the cell SIGTERM already. A second one would interrupt the save."""

    _exit_time: ExitTime | None = None

    def __init__(self, path: str, mark: str, config: FileSettings, folders: CellFolders) -> None:
        self.grace = grace_of(config)
        """The seconds that the cell gets to save after SIGTERM, and then exit with any status. None if it cannot."""
        self.pid = 0
        self.pipes: list[int] = []
        self._path = path
        self._mark = mark
        self._config = config
        self._folders = folders
        self._folder: CellFolder | None = None
        self._has_out = False
        self._stdout = self._log = -1
        self._printed = Stdout()
        self._warnings = WarningCount()
        self._result_file = config.get("result_file")
        self._details: AttemptDetails = {}
        self._status: Status | None = None
        self._disk_full = False
        self._ending: processes.Ending | None = None
        self._began = time.monotonic()
        self._exited = math.inf
        self._timeout = config["timeout"] or math.inf
        self.due = self._began + self._timeout
        """When `advance` has something to do, even if nothing else happens."""

    def set_timeout(self, timeout: float | None) -> None:
        """Changes the time limit, which counts from the attempt's start."""
        self._timeout = timeout or math.inf
        if self._exited == math.inf and not self._ending:
            self.due = self._began + self._timeout

    def start(self, setup: CellSetup) -> None:
        writing_ends: list[int] = []
        try:
            self._folder = self._folders.take(setup.code, setup.round)
            self._folder.prepare(self._config["cwd"])
            env = self._folder.enter(setup.env)
            variable, _, name = self._mark.partition("=")
            env[variable] = name
            env[REPORT_VARIABLE] = self._path + ".used"
            if self._config["needs_out"]:
                os.mkdir(self._path)
                self._has_out = True
            for _ in ("stdout", "stderr"):
                reading, writing = os.pipe()
                self.pipes.append(reading)
                writing_ends.append(writing)
            self._stdout = self.pipes[0]
            argv = fill_command(self._config["command"], setup.values)
            if "parent_fields" in self._config:
                argv = after_copying(argv, setup.values)
            self._began = time.monotonic()  # Preparing the folder is not the cell's time.
            self.due = self._began + self._timeout
            self.pid = children.spawn(argv, env, env["PWD"], *writing_ends, on_exit=self._on_exit).pid
        except OSError as error:
            self.not_started(error)
        finally:
            for fd in writing_ends:
                os.close(fd)

    def identify(self) -> processes.Identity | None:
        """The cell's process, or None once it has been reaped, since the id may be in use again."""
        return processes.identify(self.pid) if self.pid and self._exited == math.inf else None

    @property
    def cwd(self) -> str:
        """The folder in which it was started."""
        return os.path.normpath(f"{self._folder.path}/{self._config['cwd']}") if self._folder else ""

    @property
    def is_long(self) -> bool:
        """Whether the attempt, which must be over, took long enough for its files to be worth a flush."""
        return self._details.get("wall_s", math.inf) >= LONG_SECONDS

    def not_started(self, error: OSError) -> None:
        self._disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        self._write_log(f"fabfleet: cannot start it: {error.strerror}: {error.filename}\n".encode())
        self._note_exit(127 if error.errno == errno.ENOENT else 126)

    def read(self, pipe: int) -> bool:
        """Copies what the pipe holds to the log. Closes it at its end, and says whether it is still open."""
        data = os.read(pipe, 2**16)
        if not data:
            os.close(pipe)
            self.pipes.remove(pipe)
            return False
        if pipe == self._stdout and not self._result_file:
            self._printed.feed(data)
        self._take_output(pipe, data)
        return True

    def _take_output(self, pipe: int, data: bytes) -> None:
        self._write_log(data)
        if self.watch:
            self.watch.feed(pipe, data)

    @property
    def must_halt(self) -> bool:
        return bool(self.watch and self.watch.reason)

    def _write_log(self, data: bytes) -> None:
        self._warnings.feed(data)
        try:
            if self._log < 0:
                self._log = _open_log(self._path + ".log")
            write_all(self._log, data)
        except OSError as error:
            self._disk_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            self._details["note"] = f"its log is incomplete: {error.strerror}"

    def watch_for_exit(self, now: float = math.inf) -> None:
        """Makes sure that the cell's time ends at its exit, however busy the pool is then.

        Given the time, it does so only for a cell that has run for a while.
        """
        if now - self._began > _WORTH_A_THREAD and not self._exit_time and self._is_timed_here:
            self._exit_time = ExitTime(self.pid)

    @property
    def _is_timed_here(self) -> bool:
        """Whether it is a command that still runs. A function's call is timed by its worker."""
        return bool(self.pid) and self._stdout >= 0 and self._exited == math.inf

    def _on_exit(self, child: children.Child) -> None:
        assert child.code is not None
        self._note_exit(child.code)
        # A child's peak starts at its parent's, so one at or below ours says nothing about the cell.
        if child.max_rss > 1.02 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
            self._details["max_rss_mb"] = round(child.max_rss * _RSS_UNIT / 1e6, 1)

    def _note_exit(self, code: int) -> None:
        self._exited = min(time.monotonic(), self._exit_time.at if self._exit_time else math.inf)
        self._details.update({"exit_code": code, "wall_s": round(self._exited - self._began, 4)})
        if not self._ending:
            is_killed = code in _SHUTDOWN_CODES or self.grace is None
            self.due = self._exited + (0.5 if is_killed else min(0.5, self._details["wall_s"] / 4))

    def abort(self, status: Status) -> None:
        """Ends the attempt with this status, unless it has ended of its own accord."""
        may_have_saved = self.grace is not None and not self._ending
        is_cut_short = self._details.get("exit_code", _SHUTDOWN_CODES[0]) in _SHUTDOWN_CODES or may_have_saved
        if self._status is None and is_cut_short:
            self._status = status
            self._end_family()

    def _time_out(self) -> None:
        if self.pid and (
            where := stacks.stacks_of(os.environ.get(stacks.VARIABLE, ""), self.pid, _STACK_SECONDS)
        ):
            self._write_log(f"\nfabfleet: its time ran out here.\n{where}".encode())
        self.abort("timeout")

    def count_as_stopped(self) -> None:
        """Marks an attempt that has ended as stopped, when it turns out that somebody else told it to end."""
        self._status = self._status or "stopped"

    def _end_family(self) -> None:
        if self.grace is None or self._status is None or self._ending:
            self._ending = self._ending or processes.Ending([self.pid] if self.pid else [], self._mark)
        else:
            leaders = [self.pid] if self.pid else []
            self._ending = processes.Ending(leaders, self._mark, self.grace, was_asked=self.has_had_sigterm)
        self.due = 0

    def advance(self, now: float) -> bool:
        """Does what is due, and returns whether the attempt is over, with all its processes."""
        has_exited = self._exited < math.inf
        if not self._ending and not has_exited:
            if now >= self.due:
                self._time_out()
        elif not self._ending:
            # A killed cell waits a moment, since a shutdown's or a scheduler's signal may reach us next.
            quiet = (
                not self.pipes and self._details["exit_code"] not in _SHUTDOWN_CODES and self.grace is None
            )
            if quiet and self._details["wall_s"] < LONG_SECONDS and not _group_exists(self.pid):
                return True
            if quiet or now >= self.due:
                self._end_family()
        if not self._ending or (now < self.due and not has_exited):
            return False
        self.due = now + 0.05
        return self._ending.is_over() and (has_exited or not processes.family([self.pid], None))

    def _empty_pipes(self) -> None:
        for pipe in list(self.pipes):
            os.set_blocking(pipe, False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(64):
                    if not self.read(pipe):
                        break

    def conclude(self) -> Conclusion:
        """Tidies up after the attempt, and returns its status and the details of its record."""
        self._empty_pipes()
        for fd in (*self.pipes, *([self._log] if self._log >= 0 else [])):
            os.close(fd)
        for suffix in (OWN_SUFFIX, OWN_SUFFIX + ".new") if "needs_parent_out" in self._config else ():
            with contextlib.suppress(OSError):
                remove_tree(self._path + suffix)
        details = self._details.copy()
        if self._warnings.by_category:
            details["warnings"] = self._warnings.by_category
        if self.must_halt:  # whether or not it has ended by itself since, which is a matter of chance
            self._status = self._status or "halted"
        status: Status = self._status or ("ok" if details.get("exit_code") == 0 else "failed")
        left = self._leave_folder(status == "ok") if self._folder else Left()
        self._has_out = self._has_out or left.has_files
        if self._result_file:
            details.update(read_result_file(self._path, self._result_file, status == "ok"))
        elif self._stdout >= 0:
            details.update(self._printed.details(status == "ok"))
        if self._stdout >= 0:
            _add_uses(details, self._path + ".used")
        if self.watch:
            self.watch.describe(details, status, has_result="last_line" in self._details)
        if "result_missed" in details and "note" in self._details:
            add_note(details, self._details["note"])
        if left.note:
            add_note(details, left.note)
        if status == "failed" and (
            self._disk_full or free_bytes(os.path.dirname(self._path)) < DISK_FULL_BELOW
        ):
            for path in (self._path, self._path + ".log"):
                with contextlib.suppress(OSError):
                    remove_tree(path) if is_folder(path) else remove_file(path)
            return "lost", {**details, "note": DISK_FULL, "files": False}
        if left.must_repeat and status in ("ok", "failed"):
            status = "lost"
        if self._has_out and not self.is_long:  # A long cell's files are measured as they are flushed.
            note_size(self._path, details)
        return status, {**details, "files": self._has_out or self._log >= 0}

    def _take_files(self, is_ok: bool) -> Left:
        assert self._folder
        seconds, may_share = self._details.get("wall_s", 0), "collect" not in self._config
        return self._folder.finish(self._path, seconds, is_ok=is_ok, may_share=may_share)

    def _leave_folder(self, is_ok: bool) -> Left:
        assert self._folder
        left = self._take_files(is_ok)
        self._folders.give_back(self._folder)
        return left


_named_sets: set[str] = set()


def _add_uses(details: AttemptDetails, report: str) -> None:
    """Adds what a command's Pythons have used. A pool spells each set out only once."""
    if (entries := take_report(report)) is not None:
        details["used"] = id = id_of(entries)
        if id not in _named_sets:
            _named_sets.add(id)
            details["uses"] = sorted(entries)


def _open_log(path: str) -> int:
    """Opens the log for appending. It refuses a link or a named pipe that the cell has put there."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
    if not stat.S_ISREG(os.fstat(fd).st_mode):
        os.close(fd)
        raise OSError(0, "it is not a regular file")
    return fd


def _group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return group != 0
