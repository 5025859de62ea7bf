"""Runs a journal's cells, costliest first, and exits when none is left."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from ...common import children, processes
from ...common.command import fill_command
from ...common.files import free_bytes, remove_file, write_json
from ...protocol.resources import Holding
from ...protocol.sweep.journal import Event, QueuedCell
from ...protocol.sweep.versions import FIRST_POOL_VERSION, POOL_VERSION
from ...scheduling.allocate import Allocation
from ..deploy.setup import HEARTBEAT, HEARTBEAT_SECONDS
from ..reservations import Entry, Reservation, Reservations
from .admission import Admission
from .attempt import DISK_FULL, Attempt
from .cell_setup import CellSetups
from .journal import Journal, attempt_path, new_start

RESERVE_FILE = "ballast"
"""It is deleted when the disk is full, so that the last records can still be written."""
RESERVE_BYTES = 2**18
ROOM_TO_START = 2**20
POOL_DIED = "its pool was killed, or the node restarted"


def version_of(pool: Entry) -> int:
    return pool.get("version", FIRST_POOL_VERSION)


def append_using_reserve(journal: Journal, events: Sequence[Event]) -> None:
    try:
        journal.append(events)
    except OSError:
        remove_file(os.path.join(journal.folder, RESERVE_FILE))
        journal.append(events)


class Pool:
    def __init__(
        self, folder: str, reservations: Reservations, mark: str, parent_pipe: int | None = None
    ) -> None:
        """It stops, as on SIGTERM, when `parent_pipe` closes."""
        self._journal = Journal(folder)
        self._reservations = reservations
        self._mark = mark
        self._parent_pipe = parent_pipe
        self._attempts: dict[int, Attempt] = {}
        self._held: dict[int, Holding] = {}
        self._pipes: dict[int, Attempt] = {}
        self._unrecorded: list[Event] = []
        self._admission = Admission(self._journal)
        self._setups = CellSetups(self._journal)
        self._stopping = self._disk_full = False
        self._poller = select.poll()
        self._signals = processes.wake_on(signal.SIGTERM, signal.SIGINT, handler=self._on_signal)
        for fd in (self._signals, parent_pipe):
            if fd is not None:
                self._poller.register(fd, select.POLLIN)

    def _on_signal(self, *_: Any) -> None:
        self._stopping = True

    def run(self) -> None:
        processes.supervise()
        folder = self._journal.folder
        heartbeat = os.path.join(folder, HEARTBEAT)
        with self._reservations.locked():
            entry = Reservation(
                self._reservations, self._mark, os.getpid(), "pool", folder=folder, version=POOL_VERSION
            )
        if not self._take_over(entry):
            with self._reservations.locked():
                entry.remove()
            return
        write_json(heartbeat, entry.fields["owner"])
        next_beat = 0.0
        while True:
            with self._reservations.locked():
                with self._reservations.allocating():
                    entry.beat()
                    goes_on = self._turn(entry)
                if not goes_on:
                    # Under the lock, so that no cell is added between our last look and our exit.
                    processes.end_family([os.getpid()], self._mark)
                    remove_file(heartbeat)
                    entry.remove()
                    return
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS
                self._reservations.touch()
                with contextlib.suppress(OSError):
                    os.utime(heartbeat)
            self._wait(1)

    def _take_over(self, entry: Reservation) -> bool:
        """Waits until no older pool is draining this journal. Returns False if this one is stopped meanwhile."""
        journal = self._journal
        while True:
            with self._reservations.locked():
                entry.beat()
                others = self._reservations.entries(without=self._mark)
                if not any(
                    each.get("folder") == journal.folder and version_of(each) < POOL_VERSION
                    for each in others
                ):
                    journal.catch_up()
                    with contextlib.suppress(OSError):
                        journal.lose_running(POOL_DIED)
                    return True
            if self._stopping:
                return False
            self._wait(0.2)

    def _turn(self, entry: Reservation) -> bool:
        """Records what has ended and starts what may start. Says whether to go on."""
        journal = self._journal
        journal.catch_up()
        others = self._reservations.entries(without=self._mark) + self._reservations.elsewhere()
        self._disk_full = self._disk_full and free_bytes(journal.folder) < ROOM_TO_START
        now = time.time()
        expired = [cell for cell, (_, until) in journal.held.items() if until <= now]
        releases: list[Event] = [("release", expired)] if expired else []
        try:
            append_using_reserve(journal, self._unrecorded + releases)
            self._unrecorded = []
            while not self._stopping and not self._disk_full and self._start_next(others):
                pass
        except OSError:
            self._disk_full = True
        for cell, attempt in self._attempts.items():
            if self._stopping or cell in journal.cancelled:
                attempt.abort("stopped")
        halted = self._stopping or self._disk_full
        self._admission.publish(entry, list(self._held.values()), others, halted=halted)
        # Results that could not be written are worth waiting for, unless we are told to stop.
        must_stay = bool(self._attempts) or (bool(self._unrecorded) and not self._stopping)
        return must_stay or (journal.has_work and not halted)

    def _start_next(self, others: list[Entry]) -> bool:
        journal = self._journal
        if not (chosen := self._admission.next(list(self._held.values()), others)):
            return False
        queued, allocation = journal.cell_at(chosen[0]), chosen[1]
        journal.append([new_start(queued.cell, allocation.slots[0])])
        self._start(queued, allocation)
        return True

    def _start(self, queued: QueuedCell, allocation: Allocation) -> None:
        config = self._journal.file_settings(queued)
        name = self._journal.running[queued.cell].attempt
        path = attempt_path(self._journal.folder, name)
        values, env, cwd = self._setups.of(queued, name, allocation)
        env[self._mark] = name
        attempt = Attempt(path, f"{self._mark}={name}", config["timeout"], config.get("result_file"))
        self._attempts[queued.cell] = attempt
        attempt.start(fill_command(config["command"], values), env, cwd, config["needs_out"])
        process = processes.identify(attempt.pid) if attempt.pid else None
        self._held[queued.cell] = {"process": process, **allocation.holding()}
        for pipe in attempt.pipes:
            self._pipes[pipe] = attempt
            self._poller.register(pipe, select.POLLIN)

    def _wait(self, seconds: float) -> None:
        """Copies output until a cell ends, somebody wakes us, or the time has passed."""
        give_up = time.monotonic() + seconds
        woken = False
        while not woken and time.monotonic() < give_up:
            due = min([give_up, *(attempt.due for attempt in self._attempts.values())])
            for fd, _ in self._poller.poll(max(0.0, due - time.monotonic()) * 1000):
                if fd == self._signals:
                    os.read(fd, 4096)
                    woken = True
                elif fd == self._parent_pipe:
                    self._poller.unregister(fd)
                    woken = self._stopping = True
                elif not self._pipes[fd].read(fd):
                    self._forget_pipe(fd)
            if woken:
                children.reap()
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

    def _conclude(self, cell: int) -> None:
        children.reap()
        attempt = self._attempts.pop(cell)
        del self._held[cell]
        for pipe in attempt.pipes:
            self._forget_pipe(pipe)
        status, details = attempt.conclude()
        self._disk_full = self._disk_full or details.get("note") == DISK_FULL
        self._unrecorded.append(("end", self._journal.record(cell, status, details)))


def main() -> None:
    folder, alias, mark = sys.argv[1:]
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    Pool(folder, Reservations(alias), mark).run()
