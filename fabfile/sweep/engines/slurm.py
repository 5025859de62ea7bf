"""The Slurm engine: cells are packed into the tasks of job arrays, and Slurm decides where and when they run."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypedDict

from ...config.value import Value
from ...debug import log
from ...deploy.sync import Sync
from ...errors import InputError, NodeError
from ...inventory.slurm_settings import SLURM_KEYS, SlurmSettings, read_slurm_settings
from ...protocol.slurm.arrays import ArrayRecord, Deliver, GetLastLine, ListArrays, SubmitArray
from ...protocol.sweep.delivery import KnownOutputs
from ...protocol.sweep.journal import RoundRequest
from ...runs.handle import Cleaned
from ...scheduling.cells import Needs
from ...scheduling.plan import Capacity, least_load
from ...transport.agent_client import AgentClient
from ...transport.slurm import Job, Slurm, SlurmError
from ..cells import Cell
from ..code import CodeSupply
from ..collector import Collector
from ..files import SweepFile
from ..outputs import Outputs
from ..store import Store
from . import journals
from .base import Engine, LogPiece, Progress, Tick

_SOURCE = "slurm"
_MOST_TASKS = 1000
_STOP_SECONDS = 120


def pack(cells: Sequence[Cell], numbers: list[int], most: int) -> list[list[int]]:
    """At most `most` tasks of about equal cost. Cheap cells share one, up to the cost of the costliest cell."""
    numbers = sorted(numbers, key=lambda number: -cells[number].cost)
    weighed = [replace(cells[number], cost=cells[number].cost or 1e-9, needs=Needs()) for number in numbers]
    count = min(most, len(numbers), math.ceil(sum(cell.cost for cell in weighed) / weighed[0].cost - 1e-9))
    shares = least_load(weighed, list(range(len(numbers))), [Capacity(str(task), 1) for task in range(count)])
    return [[numbers[position] for position in share] for share in shares.values()]


class _TaskRequest(TypedDict):
    """What one task asks Slurm for. A task runs one cell at a time."""

    options: list[str]
    cpus: int
    throttle: int | None


def _request(settings: SlurmSettings, needs: Needs) -> _TaskRequest:
    cpus = settings.cpus or needs.slots
    options = replace(
        settings, cpus=cpus, gpus=settings.gpus or (str(needs.gpus) if needs.gpus else None)
    ).options()
    features = [f"--constraint={'&'.join(needs.tags)}"] if needs.tags else []
    return {"options": ["--no-requeue", *features, *options], "cpus": cpus, "throttle": settings.throttle}


class SlurmEngine(Engine):
    def _connect(self) -> Slurm:
        login = self.settings.get("login")
        override = Value({"login": Value(login, "--login")}, "--login").section(SLURM_KEYS)
        return Slurm(self.inventory, read_slurm_settings(self.inventory, override).login)

    def check(self, files: list[SweepFile], *, detach: bool, no_sync: bool) -> None:
        if self.settings.get("nodes"):
            raise InputError(
                "Slurm chooses the nodes. Use slurm.directives, such as --exclude=…, in place of --nodes."
            )
        requests: dict[str, _TaskRequest] = {}
        for file in files:
            settings = read_slurm_settings(self.inventory, file.keys.or_blank("slurm").section(SLURM_KEYS))
            if settings.login:
                self.settings.setdefault("login", settings.login.alias)
            self.settings["tasks"] = settings.tasks
            requests |= {
                _kind(cell): _request(settings, cell.needs)
                for cell in {c.needs: c for c in file.cells}.values()
            }
        self.settings["requests"] = requests
        with self._connect() as slurm:
            slurm.require("sbatch", "squeue", "scancel", "scontrol")
            for options in {tuple(request["options"]) for request in requests.values()}:
                try:
                    slurm.run("sbatch", *options, "--test-only", stdin="#!/bin/sh\n")
                except SlurmError as error:
                    raise InputError(f"Slurm refuses the job ({' '.join(options)}): {error}") from None

    def drive(self, store: Store, sync: Sync | None, tick: Tick, *, detach: bool) -> dict[str, str]:
        try:
            with self._connect() as slurm:
                _Arrays(self, store, slurm, sync).follow(tick, detach)
        except NodeError as error:
            self.took_all = False
            self.say(f"{self._alias}: {error}")
            return {self._alias: str(error)}
        return {}

    @property
    def _alias(self) -> str:
        return str(self.settings.get("login") or _SOURCE)

    def _visit(self, work: Callable[[Slurm], None]) -> dict[str, str]:
        try:
            with self._connect() as slurm:
                work(slurm)
        except (NodeError, SlurmError) as error:
            return {self._alias: str(error)}
        return {}

    def stop(self, store: Store) -> dict[str, str]:
        def cancel(slurm: Slurm) -> None:
            deadline, pause = time.monotonic() + _STOP_SECONDS, 0.2
            cancelled: set[str] = set()
            while active := {job.id for job in _active(slurm, store)}:
                if time.monotonic() > deadline:
                    raise SlurmError(f"Slurm has yet to end the jobs {', '.join(sorted(active))}.")
                slurm.cancel(active - cancelled)
                cancelled |= active
                time.sleep(pause := min(5, pause * 1.5))

        return self._visit(cancel)

    def collect(self, store: Store) -> dict[str, str]:
        def fetch(slurm: Slurm) -> None:
            _Arrays(self, store, slurm, None).collect(last=True)
            self.running = _running(_active(slurm, store))

        return self._visit(fetch)

    def clean(self, store: Store, force: bool, dry_run: bool) -> Cleaned:
        freed: dict[str, int] = {}

        def remove(slurm: Slurm) -> None:
            if _active(slurm, store):
                raise NodeError("the run is still going there. Stop it first.")
            outputs = Outputs(store.run, self.say)
            freed[self._alias] = journals.clean(store, outputs, slurm.agent, _SOURCE, force, dry_run)

        return Cleaned(freed, self._visit(remove))

    def visit(self, store: Store, source: str, work: Callable[[AgentClient], None]) -> dict[str, str]:
        return self._visit(lambda slurm: work(slurm.agent))

    def probe_scheduler(self, store: Store) -> None:
        def look(slurm: Slurm) -> None:
            journals.probe(self, store, slurm.agent, _SOURCE)
            self.running = _running(_active(slurm, store))

        for alias, failure in self._visit(look).items():
            self.say(f"{alias}: {failure}")

    def live_logs(self, store: Store, cell: int | None, most: int | None, follow: bool) -> Iterator[LogPiece]:
        with self._connect() as slurm:
            poll = _Backoff()

            def read() -> tuple[list[LogPiece], bool]:
                goes_on = follow and (not poll.is_due() or bool(_active(slurm, store)))
                return journals.read_logs(store, slurm.agent, _SOURCE, cell, most)[0], goes_on

            yield from journals.follow_logs(read, follow)


def _kind(cell: Cell) -> str:
    return f"{cell.needs.slots} {cell.needs.gpus} {cell.config}"


def _job_name(store: Store) -> str:
    return "fabfleet-" + store.run.id.replace(" ", "_")


def _active(slurm: Slurm, store: Store) -> list[Job]:
    return [job for job in slurm.jobs(_job_name(store)) if not job.ended]


def _running(jobs: list[Job]) -> int:
    return sum(job.state == "RUNNING" for job in jobs)


class _Backoff:
    """Due often at first, and then at a tenth of the time so far, up to `longest` seconds apart."""

    def __init__(self, shortest: float = 1, longest: float = 60) -> None:
        self._began = self._due = time.monotonic()
        self._bounds = shortest, longest

    def is_due(self) -> bool:
        now = time.monotonic()
        if now < self._due:
            return False
        self._due = now + min(max((now - self._began) / 10, self._bounds[0]), self._bounds[1])
        return True


class _Arrays:
    """One run's arrays, over one login."""

    def __init__(self, engine: SlurmEngine, store: Store, slurm: Slurm, sync: Sync | None) -> None:
        self._engine, self._store, self._slurm = engine, store, slurm
        self._folder = store.remote_folder(_SOURCE)
        self._code = CodeSupply(store, engine.inventory, sync, engine.say)
        self._collector = Collector(store, engine.say)
        self._known_outputs: KnownOutputs | None = self._collector.outputs.known(_SOURCE)
        self._receiver = self._collector.receiver(_SOURCE, slurm.agent.receive)

    def collect(self, *, last: bool = False) -> None:
        cursors = self._store.cursors.get(_SOURCE, {})
        request = Deliver(folder=self._folder, cursors=cursors, outputs=self._known_outputs, last=last)
        self._slurm.agent.stream(request, self._receiver)
        self._known_outputs = None

    def follow(self, tick: Tick, detach: bool) -> None:
        store = self._store
        queue_poll, disk_poll = _Backoff(), _Backoff(0.3, 10)
        arrays = self._submitted()
        jobs: list[Job] = []
        began, left = time.monotonic(), len(store.open_cells())
        while not store.is_stopped:
            if queue_poll.is_due() and (seen := self._ask_slurm(is_first=not jobs)) is not None:
                jobs = seen
                active = [job for job in jobs if not job.ended]
                self._engine.running = _running(active)
                self.collect(last=not active)
                if self._submit_the_rest(arrays, active):
                    arrays = self._submitted()
                elif not active:
                    return self._explain_leftovers(arrays, jobs)
                if detach:
                    return None
            elif disk_poll.is_due():
                self.collect()
            done = self._collector.cells_closed
            seconds_left = (time.monotonic() - began) * (left - done) / done if done else None
            tick(Progress(self._engine.running, seconds_left))
            time.sleep(0.1)
        return None

    def _ask_slurm(self, is_first: bool) -> list[Job] | None:
        try:
            return self._slurm.jobs(_job_name(self._store))
        except SlurmError as error:
            if is_first:
                raise
            self._engine.say(f"{error} (trying again)")  # busy controllers time out now and then
            return None

    def _submitted(self) -> list[ArrayRecord]:
        return self._slurm.agent.call(ListArrays(folder=self._folder))

    def _submit_the_rest(self, arrays: list[ArrayRecord], active: list[Job]) -> bool:
        """Each open cell is submitted once a round. A task of an earlier round keeps its cells while it runs."""
        store, slurm = self._store, self._slurm
        taken = {cell for a in arrays if a["round"] == store.round for task in a["tasks"] for cell in task}
        earlier = {array["job"]: array["tasks"] for array in arrays if array["round"] < store.round}
        stale = [job for job in active if job.id in earlier]
        slurm.cancel(f"{job.id}_{job.task}" for job in stale if job.state == "PENDING")
        taken.update(
            cell for job in stale if job.state != "PENDING" for cell in earlier[job.id][job.task or 0]
        )
        kinds: dict[str, list[int]] = defaultdict(list)
        for number in store.open_cells():
            if number not in taken:
                kinds[_kind(store.cells[number])].append(number)
        if not kinds:
            return False
        code = self._code.supply(slurm.agent, _SOURCE)
        widest = slurm.max_array_size()
        if not widest:
            raise SlurmError("this Slurm has job arrays switched off (MaxArraySize is 0)")
        budget = self._engine.settings["tasks"] or _MOST_TASKS
        total = sum(map(len, kinds.values()))
        for kind, numbers in kinds.items():
            tasks = pack(store.cells, numbers, max(1, min(widest, budget * len(numbers) // total)))
            self._submit(tasks, self._engine.settings["requests"][kind], code)
        return True

    def _submit(self, tasks: list[list[int]], request: _TaskRequest, code: str) -> None:
        store = self._store
        config = store.header["configs"][store.cells[tasks[0][0]].config]
        slots = store.cells[tasks[0][0]].needs.slots
        # Each task has a journal of its own, so the other files' settings are left out.
        configs = [each if at == config else None for at, each in enumerate(store.header["recipes"])]
        settings = RoundRequest(round=store.round, code=code, configs=configs, slots=slots, gpus=[])
        indexes = f"0-{len(tasks) - 1}" + (f"%{request['throttle']}" if request["throttle"] else "")
        options = [*request["options"], "--ntasks=1", f"--job-name={_job_name(store)}", f"--array={indexes}"]
        cells = [[store.queued_cell(number) for number in task] for task in tasks]
        log.debug("%s: submitting an array of %d tasks", self._slurm.agent.node.alias, len(tasks))
        self._slurm.agent.call(
            SubmitArray(
                folder=self._folder,
                settings=settings,
                cores=request["cpus"],
                python=self._slurm.python,
                tasks=cells,
                options=options,
            )
        )

    def _explain_leftovers(self, arrays: list[ArrayRecord], jobs: list[Job]) -> None:
        states = {(job.id, job.task): job.state for job in jobs}
        cut_short = [
            (array, task, left)
            for array in arrays
            for task, cells in enumerate(array["tasks"] if array["round"] == self._store.round else ())
            if (left := sum(map(self._store.is_open, cells)))
        ]
        self._engine.took_all = not cut_short
        for array, task, left in cut_short[:5]:
            words = self._slurm.agent.call(GetLastLine(folder=self._folder, name=array["name"], task=task))
            state = states.get((array["job"], task), "no longer known to Slurm")
            self._engine.say(
                f"Slurm's task {array['job']}_{task} ended ({state}) with {left:,} of its cells not run. {words}"
            )
