"""Runs a rented job's entry as a plain detached process, under a parent that notes how it ends."""

from __future__ import annotations

import contextlib
import hashlib
import os
import signal
import sys

from ...common import processes
from ...common.errors import RefusedError, describe
from ...common.files import read_json, read_tail, remove_file, write_json
from ...protocol.rental.job import ENDED, FORMAT, NEW, RUNNING, Job
from ..facts import has_program
from ..programs import program
from ..session import Session

LOG_TAIL = 65536


class PlainProcess:
    def __init__(self, session: Session, job: Job) -> None:
        self._session = session
        self._job = job
        self._exit_file = job.path(job.state_file("exit.json"))
        self._children: list[int] = []
        # Not random, so that the processes are found even if the start was cut short.
        self._mark = "FABFLEET_MARK_" + hashlib.sha256(os.fsencode(self._exit_file)).hexdigest()[:16]
        self.log = job.path(f"node-{job.index}.log")

    def check(self) -> None:
        if not has_program(self._session, name=self._session.python):
            raise RefusedError(f"there is no {self._session.python}. Set bootstrap.python in hosts.yaml.")

    def look(self) -> tuple[str, int | None]:
        alive = bool(processes.family(self._children, self._mark))
        ending = read_json(self._exit_file)
        if ending:
            return ENDED, ending["exit_code"]
        return RUNNING if alive else NEW, None

    def prepare(self) -> None:
        """There is no image to pull."""

    def launch(self, arguments: list[str]) -> None:
        os.close(os.open(self.log, os.O_WRONLY | os.O_CREAT, 0o600))
        argv = program("rental.process", self._exit_file, self._job.path(), self._session.python, *arguments)
        env = {**os.environ, **self._job.env, self._mark: ""}
        self._children.append(processes.detach(argv, self.log, env))

    def output(self) -> str:
        tail = read_tail(self.log, LOG_TAIL)
        return (tail.partition(b"\n")[2] if len(tail) == LOG_TAIL else tail).decode(errors="replace")

    def stop(self) -> None:
        processes.end_family(self._children, self._mark, self._job.stop_timeout)

    def discard(self, ours: bool) -> None:
        if ours:
            processes.end_family(self._children, self._mark, 0)
            remove_file(self._exit_file)


def main() -> None:
    exit_file, folder, *argv = sys.argv[1:]
    processes.supervise()
    signal.signal(signal.SIGTERM, lambda *_: None)  # to see the entry out
    try:
        entry = processes.spawn(argv, os.environ, folder, 1, 2)
    except OSError as error:
        sys.exit(describe(error))
    while (ended := os.wait())[0] != entry:
        pass
    with contextlib.suppress(OSError):
        write_json(exit_file, {"format": FORMAT, "exit_code": processes.exit_code(ended[1])})
    # What the entry left behind stays a child of this process, where teardown finds it.
    with contextlib.suppress(ChildProcessError):
        while processes.HAS_PROC:
            os.wait()
