"""Runs a journal's cells, costliest first, and exits when none is left."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import sys
import time
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common import children, nfs, processes
from ...common.files import flush, free_bytes, remove_file, write_json
from ...protocol.function import LINGER, LINGER_SECONDS
from ...protocol.journal import (
    HEARTBEAT,
    HEARTBEAT_SECONDS,
    HOLD_SECONDS,
    POOL_VERSION,
    AttemptRecord,
    Event,
    FileSettings,
    QueuedCell,
    Score,
)
from ...protocol.node import Holding, Resources
from ...scheduling.allocate import Allocation
from ..folders.cell_folder import CellFolders
from ..reservations import Reservation, ReservationEntry, Reservations
from .admission import Admission
from .attempt import Attempt, Conclusion
from .background import Flushes
from .cell_setup import CellSetup, CellSetups
from .journal import DISK_FULL, ROOM_TO_START, Journal, attempt_path, new_start
from .memory import MemoryWatch
from .passed import accept_values
from .stacks import offer_stacks

if TYPE_CHECKING:
    from .function_attempt import CallBatch
    from .trouble import JournalWatch
    from .workers import WarmWorkers

_GRANT_SECONDS = 0.1
"""How long a cell's allocation may pass on to cells of its size. Allocating costs more than a short call."""
_LONGEST_TURN = 5
"""The most seconds spent starting cells in one turn. On a slow disk the pool might otherwise seem frozen."""


class _Grant(NamedTuple):
    """An allocation that may pass from cell to cell of this size, up to the time `until`."""

    allocation: Allocation
    size: Resources
    until: float


class Pool:
    def __init__(
        self, folder: str, reservations: Reservations, mark: str, parent_pipe: int | None = None
    ) -> None:
        """The pool stops, as it does on SIGTERM, when `parent_pipe` closes."""
        self._reservations = reservations
        offer_stacks(reservations.stacks)
        self._open(folder)
        self._mark = mark
        self._parent_pipe = parent_pipe
        self._attempts: dict[int, Attempt] = {}
        self._held: dict[int, Holding] = {}
        self._pipes: dict[int, Attempt] = {}
        self._flushes = Flushes()
        self._watched_at = 0.0
        self._unrecorded: list[AttemptRecord] = []
        self._scores: list[tuple[int, Score]] = []
        """With their rounds, the scores for `halving` that are not in the journal yet."""
        self._grants: dict[int, _Grant] = {}
        self._freed: list[_Grant] = []
        """The grants of the cells that have ended well since the last turn."""
        self._workers: WarmWorkers | None = None
        self._batches: dict[int, tuple[CallBatch, _Grant]] = {}
        """The batches of calls that run now, by the descriptor of their worker's socket."""
        self._memory = MemoryWatch()
        self._folders = CellFolders()
        self._stopping = self._disk_full = False
        self._lacking: list[str] = []
        """The names of `pass_env` that keep the next cell from starting."""
        self._poller = select.poll()
        accept_values(reservations)
        self._signals = processes.wake_on(signal.SIGTERM, signal.SIGINT, handler=self._on_signal)
        for fd in (self._signals, parent_pipe):
            if fd is not None:
                self._poller.register(fd, select.POLLIN)

    def _open(self, folder: str) -> None:
        self._journal = Journal(folder)
        self._admission = Admission(self._journal, self._reservations)
        self._setups = CellSetups(self._journal)
        self._watch: JournalWatch | None = None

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
            self._journal.catch_up()
            with contextlib.suppress(OSError):
                self._journal.lose_running()
        write_json(heartbeat, entry.fields["owner"])
        next_beat = 0.0
        while True:
            with self._reservations.locked():
                entry.beat()
                goes_on = self._turn(entry)
                if not goes_on and not self._folders.free:
                    # Under the lock, so that no cell is added between our last look and our exit.
                    processes.end_family([os.getpid()], self._mark)
                    remove_file(heartbeat)
                    entry.remove()
                    return
            if not goes_on:
                self._folders.remove_one()  # between turns, since it may be slow
                continue
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + HEARTBEAT_SECONDS
                self._reservations.touch()
                with contextlib.suppress(OSError):
                    os.utime(heartbeat)
                    self._look_for_trouble()
            self._wait(self._admission.look(self._holdings(idle=True), 1))
            while self._pass_on_grants():
                self._wait(_GRANT_SECONDS)

    def _look_for_trouble(self) -> None:
        journal = self._journal
        if journal.rounds and any("notify_on" in (file or ()) for file in journal.latest_round["configs"]):
            from .trouble import JournalWatch

            if not self._watch or self._watch.round != max(journal.rounds):
                self._watch = JournalWatch(journal.folder, max(journal.rounds))
            self._watch.look()

    def announce_end(self, *, wait: bool) -> None:
        """Runs `notify` if the round has ended with this pool. Call it after `run`."""
        if self._journal.rounds and any(
            "notify" in (file or ()) for file in self._journal.latest_round["configs"]
        ):
            from .checkpoints import run_folder_of
            from .notify import announce_if_alone

            with contextlib.suppress(OSError):
                self._look_for_trouble()
                for command in self._watch.herald.commands if self._watch and wait else ():
                    command.wait()
                flush(self._journal.fd)  # so that another task on NFS sees this one's end
                announce_if_alone(run_folder_of(self._journal.folder), wait=wait)

    def _pass_on_grants(self) -> bool:
        """Gives freed grants straight to the next cells, which is far quicker than a turn. Says whether that sufficed.

        The reservation keeps its slots and GPUs. The next full turn names the new processes in it.
        """
        freed, self._freed = self._freed, []
        if not freed or len(freed) != len(self._unrecorded) or self._stopping or self._disk_full:
            return False
        if time.monotonic() > min(grant.until for grant in freed):
            return False
        commands: list[tuple[QueuedCell, _Grant]] = []
        with self._reservations.locked():
            journal, seen = self._journal, self._journal.end
            journal.catch_up()
            if journal.end != seen or journal.failed_on or journal.is_refused or journal.awaits_round:
                return False
            has_sufficed = all(self._pass_on(grant, commands) for grant in freed)
        for queued, grant in commands:  # without the lock, for which the machine's other pools wait
            self._start(queued, grant)
        return has_sufficed

    def _pass_on(self, grant: _Grant, commands: list[tuple[QueuedCell, _Grant]]) -> bool:
        """Gives a grant to the next cell, if that is of its size. A plain command is only added to `commands`."""
        journal = self._journal
        heads = journal.heads()
        if not heads or heads[0][2] != grant.size:
            return False
        queued = journal.cell_at(heads[0][1])
        if queued.round < max(journal.rounds):
            return False
        if self._setups.lacks(queued) or not self._clear_gpus(queued, grant.allocation):
            return False
        try:
            if self._workers and self._begin_batch(queued, grant):
                del self._unrecorded[0]
                return True
            journal.append([("end", self._unrecorded[0]), new_start(queued.cell, grant.allocation.slots[0])])
        except OSError:
            return False
        del self._unrecorded[0]
        config = journal.file_settings(queued)
        # The next grant must see which worker a call took, and a checkpoint is adopted under the lock.
        if "function" in config or "needs_checkpoint" in config:
            self._start(queued, grant)
        else:
            commands.append((queued, grant))
        return True

    def _begin_batch(self, queued: QueuedCell, grant: _Grant) -> bool:
        from .function_attempt import begin_batch

        assert self._workers
        if batch := begin_batch(self._journal, self._workers, grant.allocation, self._unrecorded[0], queued):
            self._batches[batch.worker.channel] = batch, grant
            self._poller.register(batch.worker.channel, select.POLLIN)
        return bool(batch)

    def _end_batches(self) -> None:
        for fd, (batch, grant) in list(self._batches.items()):
            if self._workers and (batch.due <= time.monotonic() or self._stopping):
                with contextlib.suppress(KeyError):
                    self._poller.unregister(fd)
                final, self._workers.calling = batch.end(), batch.worker
                del self._batches[fd]
                self._start(final, grant)

    def _holdings(self, *, idle: bool) -> list[Holding]:
        for cell, holding in self._held.items():
            if "process" not in holding:  # Most short cells end before anybody needs to know this.
                holding["process"], holding["cwd"] = self._attempts[cell].identify(), self._attempts[cell].cwd
        if not self._workers:
            return list(self._held.values())
        batches = (batch.worker.holding for batch, _ in self._batches.values())
        return [*self._held.values(), *batches, *self._workers.holdings(idle=idle)]

    def _turn(self, entry: Reservation) -> bool:
        """Records what has ended and starts what may start. Says whether to go on."""
        journal = self._journal
        journal.catch_up()
        others = self._reservations.entries(without=self._mark)
        self._disk_full = self._disk_full and free_bytes(journal.folder) < ROOM_TO_START
        now = time.time()
        self._lacking = []
        # A hold that ends far ahead was made before the clock was set back.
        expired = [
            cell for cell, (_, until) in journal.held.items() if not 0 < until - now < 2 * HOLD_SECONDS
        ]
        releases: list[Event] = [("release", expired)] if expired else []
        try:
            if self._scores:
                journal.append_using_reserve([("scores", at, [score]) for at, score in self._scores])
                self._scores.clear()
            while self._unrecorded:
                journal.judge_gpus(self._unrecorded[0])
                journal.append_using_reserve(journal.ending(self._unrecorded[0]))
                del self._unrecorded[0]
            journal.append_using_reserve(releases)
            self._end_batches()
            until = time.monotonic() + _LONGEST_TURN
            while not self._stopping and not self._disk_full and self._start_next(others):
                if time.monotonic() > until:
                    break
        except OSError:
            self._disk_full = True
        for cell, attempt in self._attempts.items():
            if self._stopping or cell in journal.cancelled or cell in journal.evicted:
                attempt.abort("stopped")
            elif cell in journal.renewed:
                attempt.set_timeout(journal.file_settings(journal.cell_at(journal.renewed[cell]))["timeout"])
        halted = self._stopping or self._disk_full or journal.is_refused or bool(self._lacking)
        if self._workers:
            free_slots = journal.latest_round["slots"] - len(self._attempts) - len(self._batches)
            self._workers.tidy(free_slots, others_wait=any(other.get("wish") for other in others))
        self._admission.publish(entry, self._holdings(idle=True), others, halted=halted)
        # Results that could not be written are worth waiting for, unless we are told to stop.
        must_stay = bool(self._held) or (bool(self._unrecorded or self._batches) and not self._stopping)
        if must_stay or (not halted and self._expects_cells()):
            return True
        return bool(self._workers and self._workers.retire_all())

    def _expects_cells(self) -> bool:
        """Whether cells are left or may come. An attached executor keeps the file LINGER fresh to say so."""
        if self._workers and not self._journal.has_work:
            return nfs.was_touched_within(os.path.join(self._journal.folder, LINGER), LINGER_SECONDS)
        return self._journal.has_work

    def _start_next(self, others: list[ReservationEntry]) -> bool:
        journal = self._journal
        if journal.is_refused or journal.awaits_round:
            return False
        self._watch_for_exits(time.monotonic())  # since many starts in a row take time
        if not (chosen := self._admission.next(self._holdings(idle=False), others)):
            return False
        queued, allocation = journal.cell_at(chosen[0]), chosen[1]
        if queued.round < max(journal.rounds):  # a controller adds it again, with the latest code
            journal.append([("drop", [queued.cell])])
            return True
        self._lacking = self._setups.lacks(queued)
        if self._lacking:
            return False
        if self._clear_gpus(queued, allocation):
            journal.append([new_start(queued.cell, allocation.slots[0])])
            # The admission must see each start while a larger cell waits, of this run or another.
            wishes = filter(None, (other.get("wish") for other in others))
            is_contested = allocation.choice or any(wish[1] > queued.slots for wish in wishes)
            until = 0 if is_contested else time.monotonic() + _GRANT_SECONDS
            self._start(queued, _Grant(allocation, queued.resources, until))
        return True

    def _clear_gpus(self, queued: QueuedCell, allocation: Allocation) -> bool:
        """Retires idle workers from the cell's GPUs, and returns False until they have gone."""
        if not self._workers or not allocation.gpus:
            return True
        from .function_attempt import kind_of

        config = self._journal.file_settings(queued)
        setup = self._setups.of(queued, "", allocation, None)
        kind = kind_of(config, setup) if "function" in config else None
        return self._workers.clear_gpus(allocation, kind)

    def _start(self, queued: QueuedCell, grant: _Grant) -> None:
        allocation = grant.allocation
        config = self._journal.file_settings(queued)
        name = self._journal.running[queued.cell].attempt
        path = attempt_path(self._journal.folder, name)
        setup = self._setups.of(queued, name, allocation, self._admission.usable_gpus)
        error = self._setups.begin_checkpoint(queued) if "needs_checkpoint" in config else None
        if "function" in config and not error:
            attempt = self._call(path, config, setup, allocation)
        else:
            attempt = Attempt(path, f"{self._mark}={name}", config, self._folders)
            attempt.not_started(error) if error else attempt.start(setup)
        if "stop_if" in config or "halving" in config:
            from .halting import MetricWatch

            attempt.watch = MetricWatch(config, queued, self._journal.scores[queued.round], self._scores)
        self._attempts[queued.cell], self._grants[queued.cell] = attempt, grant
        self._held[queued.cell] = {**allocation.holding(), "attempt": name}
        if queued.memory and attempt.pid:
            self._memory.add(queued.cell, attempt.pid, name, queued.memory)
        for pipe in attempt.pipes:
            self._pipes[pipe] = attempt
            self._poller.register(pipe, select.POLLIN)

    def _call(self, path: str, config: FileSettings, setup: CellSetup, allocation: Allocation) -> Attempt:
        if not self._workers:
            from .function_attempt import FunctionAttempt
            from .workers import WarmWorkers

            self._workers, self._function_attempt = WarmWorkers(self._mark, self._folders), FunctionAttempt
        attempt = self._function_attempt(path, config, self._workers)
        attempt.call(setup, allocation)
        return attempt

    def _wait(self, seconds: float) -> None:
        """Copies output until a cell ends, somebody wakes us, or the time has passed."""
        give_up = time.monotonic() + seconds
        if self._workers:
            batches = () if self._disk_full else (batch.due for batch, _ in self._batches.values())
            give_up = min(give_up, self._workers.due, *batches)
        woken = False
        while not woken and time.monotonic() < give_up:
            due = min([give_up, self._memory.due, *(attempt.due for attempt in self._attempts.values())])
            for fd, _ in self._poller.poll(max(0.0, due - time.monotonic()) * 1000):
                if fd == self._signals:
                    os.read(fd, 4096)
                    woken = True
                elif fd == self._parent_pipe:
                    self._read_parent(fd)
                    woken = True
                elif fd in self._batches:
                    self._poller.unregister(fd)
                    self._batches[fd][0].due = 0
                    woken = True
                elif not self._pipes[fd].read(fd):
                    self._forget_pipe(fd)
            if woken:
                children.reap()
                self._flushes.finish()
            self._watch_for_exits(now := time.monotonic())
            if now >= self._memory.due:
                self._memory.check()
            for cell, attempt in list(self._attempts.items()):
                if self._stopping:
                    attempt.abort("stopped")
                elif attempt.must_halt:
                    attempt.abort("halted")
                if attempt.advance(now):
                    self._conclude(cell)
                    woken = True
            woken = woken or bool(self._scores)

    def _read_parent(self, fd: int) -> None:
        self._poller.unregister(fd)
        self._stopping = True

    def _watch_for_exits(self, now: float) -> None:
        if now > self._watched_at + 0.02:
            self._watched_at = now
            for attempt in self._attempts.values():
                attempt.watch_for_exit(now)

    def _forget_pipe(self, fd: int) -> None:
        del self._pipes[fd]
        self._poller.unregister(fd)

    def _conclude(self, cell: int) -> None:
        children.reap()
        attempt = self._attempts.pop(cell)
        for pipe in attempt.pipes:
            self._forget_pipe(pipe)
        is_long = attempt.is_long
        for other in self._attempts.values() if is_long else ():  # since it may have left many files
            other.watch_for_exit()
        status, details = attempt.conclude()
        self._memory.conclude(cell, status, details)
        if is_long and details["files"]:
            self._held[cell]["process"] = None  # It keeps its slots until it is recorded.
            out = attempt_path(self._journal.folder, self._held[cell]["attempt"])
            self._flushes.start(out, details, lambda: self._record(cell, attempt, (status, details)))
        else:
            self._record(cell, attempt, (status, details))

    def _record(self, cell: int, attempt: Attempt, conclusion: Conclusion) -> None:
        (status, details), grant = conclusion, self._grants.pop(cell)
        del self._held[cell]
        if attempt.grace is not None:
            self._setups.end_checkpoint(cell, status, details)
        if grant.size.gpus and (gpus := grant.allocation.gpus or _slurm_gpus()):
            details["gpus"] = gpus
        if status == "ok":
            self._freed.append(grant)
        self._disk_full = self._disk_full or details.get("note") == DISK_FULL
        self._unrecorded.append(self._journal.record(cell, status, details))


def _slurm_gpus() -> list[str]:
    """The GPUs of the Slurm task, which all its cells have, since a pool allocates none there."""
    return [gpu for gpu in os.environ.get("SLURM_JOB_GPUS", "").split(",") if gpu]


def main() -> None:
    folder, alias, mark = sys.argv[1:]
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    pool = Pool(folder, Reservations(alias), mark)
    pool.run()
    pool.announce_end(wait=False)
