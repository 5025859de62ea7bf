"""Runs a rented job's entry as a plain detached process, under a parent that notes how it ends."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import sys

from ...common import children, processes
from ...common.errors import RefusedError, describe
from ...common.files import read_json, read_tail, remove_file, write_json
from ...protocol.rental.job import ENDED, FORMAT, NEW, RUNNING, ExitRecord, Job, State
from ..facts import has_program
from ..programs import program
from ..session import Session
from .paths import JobPaths

LOG_TAIL = 65536


class PlainProcess:
    def __init__(self, session: Session, job: Job) -> None:
        self._session = session
        self._job = job
        self._paths = paths = JobPaths(job)
        self._exit_file = paths.absolute(paths.exit_record)
        self._children: list[int] = []
        # Not random, so that the processes are found even if the start was cut short.
        self._mark = "FABFLEET_MARK_" + hashlib.sha256(os.fsencode(self._exit_file)).hexdigest()[:16]
        self.log = paths.absolute(paths.log)

    def check(self) -> None:
        if not has_program(self._session, name=self._session.python):
            raise RefusedError(f"there is no {self._session.python}. Set bootstrap.python in hosts.yaml.")

    def look(self) -> tuple[State, int | None]:
        alive = bool(processes.family(self._children, self._mark))
        ending: ExitRecord | None = read_json(self._exit_file)
        if ending:
            return ENDED, ending["exit_code"]
        return RUNNING if alive else NEW, None

    def prepare(self) -> None:
        """There is no image to pull."""

    def launch(self, arguments: list[str]) -> None:
        os.close(os.open(self.log, os.O_WRONLY | os.O_CREAT, 0o600))
        argv = program(
            "rental.process", self._exit_file, self._paths.folder, self._session.python, *arguments
        )
        env = {**self._session.environment, **self._job["env"], self._mark: ""}
        self._children.append(children.detach(argv, self.log, env).pid)

    def output(self) -> str:
        tail = read_tail(self.log, LOG_TAIL)
        return (tail.partition(b"\n")[2] if len(tail) == LOG_TAIL else tail).decode(errors="replace")

    def stop(self) -> None:
        processes.end_family(self._children, self._mark, self._job["stop_timeout"])

    def discard(self, ours: bool) -> None:
        if ours:
            processes.end_family(self._children, self._mark, 0)
            remove_file(self._exit_file)


def main() -> None:
    exit_file, folder, *argv = sys.argv[1:]
    processes.supervise()
    signal.signal(signal.SIGTERM, lambda *_: None)  # so that it outlives the entry, and records its status
    try:
        entry = children.spawn(argv, os.environ, folder, 1, 2)
    except OSError as error:
        sys.exit(describe(error))
    while entry.code is None:
        children.reap(block=True)
    with contextlib.suppress(OSError):
        write_json(exit_file, ExitRecord(format=FORMAT, exit_code=entry.code))
    # What the entry left behind stays a child of this process, where teardown finds it.
    while children.reap(block=True):
        pass
