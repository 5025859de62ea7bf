"""Runs a journal's cells, costliest first, and exits when none is left."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from typing import Any

from ...common import processes
from ...common.command import fill_command, fill_text
from ...common.files import free_bytes, remove_file, write_json
from ...scheduling.allocate import Allocation, grant
from ..deploy.setup import HEARTBEAT, HEARTBEAT_SECONDS
from ..reservations import Reservation, Reservations, wake
from .attempt import DISK_FULL, Attempt
from .journal import Journal, QueuedCell, attempt_path, new_start

BALLAST = "ballast"
"""A file to delete when the disk is full, so that the last records can still be written."""
BALLAST_BYTES = 2**18
ROOM_TO_START = 2**20

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)


def append_with_ballast(journal: Journal, events: list[list[Any]]) -> None:
    try:
        journal.append(events)
    except OSError:
        remove_file(os.path.join(journal.folder, BALLAST))
        journal.append(events)


class Pool:
    def __init__(self, folder: str, ledger: Reservations, mark: str, lifeline: int | None = None) -> None:
        """It stops, as on SIGTERM, when `lifeline` closes."""
        self._journal = Journal(folder)
        self._ledger = ledger
        self._mark = mark
        self._lifeline = lifeline
        self._attempts: dict[int, Attempt] = {}
        self._held: dict[int, dict[str, Any]] = {}
        self._pipes: dict[int, Attempt] = {}
        self._unrecorded: list[list[Any]] = []
        self._wish: list[Any] | None = None
        self._inherited = dict(os.environ)
        self._stopping = self._disk_full = False
        self._poller = select.poll()
        self._signals = processes.wake_on(signal.SIGTERM, signal.SIGINT, handler=self._on_signal)
        for fd in (self._signals, lifeline):
            if fd is not None:
                self._poller.register(fd, select.POLLIN)

    def _on_signal(self, *_: Any) -> None:
        self._stopping = True

    def run(self) -> None:
        processes.supervise()
        folder = self._journal.folder
        heartbeat = os.path.join(folder, HEARTBEAT)
        with self._ledger.locked():
            entry = Reservation(self._ledger, self._mark, os.getpid(), "pool", folder=folder)
        write_json(heartbeat, entry.fields["owner"])
        next_beat = 0.0
        while True:
            with self._ledger.locked():
                if not self._turn(entry):
                    # Under the lock, so that no ticket arrives between our last look and our leaving.
                    processes.end_family([os.getpid()], self._mark)
                    remove_file(heartbeat)
                    entry.remove()
                    return
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS
                self._ledger.touch()
                with contextlib.suppress(OSError):
                    os.utime(heartbeat)
            self._wait()

    def _turn(self, entry: Reservation) -> bool:
        """Records what has ended and starts what may start. Says whether to go on."""
        journal = self._journal
        journal.catch_up()
        others = self._ledger.entries(without=self._mark)
        self._disk_full = self._disk_full and free_bytes(journal.folder) < ROOM_TO_START
        now = time.time()
        expired = [cell for cell, (_, until) in journal.held.items() if until <= now]
        try:
            append_with_ballast(journal, self._unrecorded + ([["release", expired]] if expired else []))
            self._unrecorded = []
            while not self._stopping and not self._disk_full and self._start_next(others):
                pass
        except OSError:
            self._disk_full = True
        for cell, attempt in self._attempts.items():
            if self._stopping or cell in journal.cancelled:
                attempt.abort("stopped")
        halted = self._stopping or self._disk_full
        self._wish = None if halted else self._wish
        held = list(self._held.values())
        if (held, self._wish) != (entry.fields["held"], entry.fields.get("wish")):
            with contextlib.suppress(OSError):
                entry.update(held=held, wish=self._wish)
            for other in others:
                if other.get("wish"):
                    wake(other)
        # Results that could not be written are worth waiting for, unless we are told to stop.
        must_stay = bool(self._attempts) or (bool(self._unrecorded) and not self._stopping)
        return must_stay or (journal.has_work and not halted)

    def _start_next(self, others: list[dict[str, Any]]) -> bool:
        journal = self._journal
        heads = journal.heads()
        if not heads:
            self._wish = None
            return False
        since = self._wish[0] if self._wish else time.time()
        wishes = [other["wish"] for other in others if other.get("wish")]
        older = [(wish[1], wish[2]) for wish in sorted(wishes) if wish[0] < since]
        held = [*self._held.values(), *(holding for other in others for holding in other["held"])]
        granted = grant(journal.rounds[max(journal.rounds)], held, older, [head[2:] for head in heads])
        if not granted:
            self._wish = [since, *heads[0][2:]]
            return False
        if granted.choice == 0:
            self._wish = None
        ticket = journal.ticket(heads[granted.choice][1])
        journal.append([new_start(ticket.cell, granted.slots[0])])
        self._start(ticket, granted)
        return True

    def _start(self, ticket: QueuedCell, granted: Allocation) -> None:
        settings = self._journal.rounds[ticket.round]
        config = settings["configs"][ticket.config]
        name = self._journal.running[ticket.cell].attempt
        path = attempt_path(self._journal.folder, name)
        values = {**settings["values"], "out": path, "slot": str(granted.slots[0]), **ticket.values}
        env = {**self._inherited, **settings["env"], self._mark: name}
        env.update((variable, fill_text(parts, values)) for variable, parts in config["env"].items())
        threads = max(1, settings["cores"] * ticket.slots // settings["slots"])
        for variable in _THREAD_VARIABLES:
            env.setdefault(variable, env.get("OMP_NUM_THREADS", str(threads)).partition(",")[0])
        if granted.gpus:
            env.update(_gpu_variables(granted.gpus))
        cwd = env["PWD"] = os.path.normpath(os.path.join(settings["code"], config["cwd"]))
        attempt = self._attempts[ticket.cell] = Attempt(path, f"{self._mark}={name}", config["timeout"])
        attempt.start(fill_command(config["command"], values), env, cwd, config["needs_out"])
        process = processes.identify(attempt.pid) if attempt.pid else None
        self._held[ticket.cell] = {"process": process, "slots": granted.slots, "gpus": granted.gpus}
        for pipe in attempt.pipes:
            self._pipes[pipe] = attempt
            self._poller.register(pipe, select.POLLIN)

    def _wait(self) -> None:
        """Copies output until a cell ends, somebody wakes us, or a second has passed."""
        give_up = time.monotonic() + 1
        woken = False
        while not woken and time.monotonic() < give_up:
            due = min([give_up, *(attempt.due for attempt in self._attempts.values())])
            for fd, _ in self._poller.poll(max(0.0, due - time.monotonic()) * 1000):
                if fd == self._signals:
                    os.read(fd, 4096)
                    woken = True
                elif fd == self._lifeline:
                    self._poller.unregister(fd)
                    woken = self._stopping = True
                elif not self._pipes[fd].read(fd):
                    self._forget_pipe(fd)
            if woken:
                self._reap()
            now = time.monotonic()
            for cell, attempt in list(self._attempts.items()):
                if self._stopping:
                    attempt.abort("stopped")
                if attempt.advance(now):
                    self._conclude(cell)
                    woken = True

    def _forget_pipe(self, fd: int) -> None:
        del self._pipes[fd]
        self._poller.unregister(fd)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.wait4(-1, os.WNOHANG))[0]:
                for attempt in self._attempts.values():
                    if attempt.pid == ended[0]:
                        attempt.exited(ended[1], ended[2])

    def _conclude(self, cell: int) -> None:
        self._reap()
        attempt = self._attempts.pop(cell)
        del self._held[cell]
        for pipe in attempt.pipes:
            self._forget_pipe(pipe)
        status, fields = attempt.conclude()
        self._disk_full = self._disk_full or fields.get("note") == DISK_FULL
        self._unrecorded.append(["end", self._journal.record(cell, status, **fields)])


def _gpu_variables(gpus: list[str]) -> dict[str, str]:
    variables = dict.fromkeys(["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"], ",".join(gpus))
    if os.path.exists("/dev/kfd"):
        # AMD's HIP would apply the CUDA list to what the ROCr list has left, and so find nothing.
        variables["HIP_VISIBLE_DEVICES"] = ",".join(map(str, range(len(gpus))))
    return variables


def main() -> None:
    folder, alias, mark = sys.argv[1:]
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    Pool(folder, Reservations(alias), mark).run()
