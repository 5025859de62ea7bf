"""The Slurm engine: cells are packed into the tasks of job arrays, and Slurm decides where and when they run."""

import contextlib
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence, Set
from dataclasses import replace
from typing import TYPE_CHECKING, TypedDict

from ...config.value import Value
from ...debug import log
from ...deploy.sync import Sync
from ...errors import InputError, NodeError
from ...inventory.node import Node
from ...inventory.passed import passed_values
from ...inventory.slurm_settings import SLURM_KEYS, SlurmSettings, read_slurm_settings
from ...protocol.slurm.arrays import (
    ArrayRecord,
    Deliver,
    GetLastLine,
    ListArrayClusters,
    ListArrays,
    SubmitArray,
)
from ...protocol.slurm.commands import CLUSTER_VARIABLE
from ...protocol.slurm.drops import DropFromTasks
from ...protocol.sweep.delivery import KnownOutputs
from ...protocol.sweep.journal import FileSettings, RoundRequest, longest_grace
from ...protocol.sweep.passed import names_in
from ...protocol.sweep.status import AttemptView
from ...runs.handle import Cleaned
from ...scheduling.cells import Needs
from ...scheduling.plan import Capacity, least_load
from ...transport.agent_client import AgentClient
from ...transport.slurm import Job, Slurm, SlurmError, local_submitter
from ..cells import Cell
from ..code import CodeSupply
from ..collector import Collector
from ..files import SweepFile
from ..outputs import Outputs
from ..store import Store
from . import journals, slurm_limits
from .base import Engine, LogPiece, Progress, Tick, steps_for

if TYPE_CHECKING:
    from ..login_steps import LoginSteps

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


def _request(settings: SlurmSettings, needs: Needs, file: FileSettings) -> _TaskRequest:
    cpus = settings.cpus or needs.slots
    gpus = settings.gpus or (str(math.ceil(needs.gpus)) if needs.gpus else None)
    memory = max(needs.memory, settings.memory or 0) if needs.memory else settings.memory
    options = replace(settings, cpus=cpus, gpus=gpus, memory=memory).options()
    features = [f"--constraint={'&'.join(needs.tags)}"] if needs.tags else []
    requeue = ["--requeue", "--open-mode=append"] if "needs_checkpoint" in file else ["--no-requeue"]
    return {"options": [*requeue, *features, *options], "cpus": cpus, "throttle": settings.throttle}


class SlurmEngine(Engine):
    def _login(self) -> Node | None:
        login = self.settings.get("login")
        override = Value({"login": Value(login, "--login")}, "--login").section(SLURM_KEYS)
        return read_slurm_settings(self.inventory, override).login

    def _connect(self) -> Slurm:
        return Slurm(self.inventory, self._login())

    def submitter(self) -> Node:
        return self._login() or local_submitter(self.inventory)

    def check(self, files: list[SweepFile], *, detach: bool, no_sync: bool) -> None:
        if self.settings.get("nodes"):
            raise InputError(
                "Slurm chooses the nodes. Use slurm.directives, such as --exclude=…, in place of --nodes."
            )
        is_resumed = "requests" in self.settings
        requests: dict[str, _TaskRequest] = {}
        for file in files:
            settings = read_slurm_settings(self.inventory, file.keys.or_blank("slurm").section(SLURM_KEYS))
            if settings.login:
                self.settings.setdefault("login", settings.login.alias)
            self.settings["tasks"] = settings.tasks
            requests |= {
                _kind(cell): _request(settings, cell.needs, file.settings)
                for cell in sorted({c.needs: c for c in file.cells}.values(), key=lambda c: c.needs.memory)
            }
        self.settings["requests"] = requests
        with self._connect() as slurm:
            slurm.require("sbatch", "squeue", "scancel", "scontrol")
            for options in {tuple(request["options"]) for request in requests.values()}:
                words = slurm_limits.refusal(slurm, options, 1)
                # The run's own tasks may be what fills the queue, and those that still wait will make way.
                if words and not (is_resumed and slurm_limits.is_queue_full(words)):
                    raise InputError(f"Slurm refuses the job ({' '.join(options)}): {words}")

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
            if grace := longest_grace(store.header["recipes"]):
                _ask_to_end(slurm, store, grace)
            deadline, pause = time.monotonic() + _STOP_SECONDS, 0.2
            cancelled: set[tuple[str, str]] = set()
            while jobs := _active(slurm, store):
                active = {(job.cluster, job.id) for job in jobs}
                if time.monotonic() > deadline:
                    ids = ", ".join(sorted(job for _, job in active))
                    raise SlurmError(f"Slurm has yet to end the jobs {ids}.")
                # A task may have requeued itself just as it was cancelled.
                _cancel(
                    slurm, (active - cancelled) | {(j.cluster, j.id) for j in jobs if j.state == "PENDING"}
                )
                cancelled |= active
                time.sleep(pause := min(5, pause * 1.5))

        return self._visit(cancel)

    def drop(self, store: Store, cells: list[int]) -> dict[str, str]:
        def drop_from_tasks(slurm: Slurm) -> None:
            folder, dropped = store.remote_folder(_SOURCE), store.dropped.cells
            arrays = slurm.agent.call(ListArrays(folder=folder))
            by_task: dict[str, list[int]] = {}
            needless: set[tuple[str, str]] = set()
            for job in _active(slurm, store):
                for array in (array for array in arrays if _belongs(job, array)):
                    own = array["tasks"][job.task or 0]
                    if gone := sorted(dropped.intersection(own)):
                        by_task[f"{array['name']}-{job.task or 0}"] = gone
                    if job.state == "PENDING" and len(gone) == len(own):
                        needless.add((job.cluster, f"{job.id}_{job.task}"))
            _cancel(slurm, needless)
            slurm.agent.call(DropFromTasks(folder=folder, cells=by_task, every=sorted(dropped)))

        return self._visit(drop_from_tasks)

    def collect(self, store: Store) -> dict[str, str]:
        def fetch(slurm: Slurm) -> None:
            _Arrays(self, store, slurm, None).collect(last=True)
            active = _active(slurm, store)
            self.running, self.has_work = _running(active), bool(active)
            if not active and (steps := steps_for(store, self.say)):
                steps.on(slurm.agent, _SOURCE).when_idle()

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

    def visit_all(self, store: Store, work: Callable[[AgentClient, str], None]) -> None:
        self._visit(lambda slurm: work(slurm.agent, _SOURCE))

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
    kind = f"{cell.needs.slots} {math.ceil(cell.needs.gpus)} {cell.config}"
    # Sizes within a fifth of each other share an array, or a formula could make one for each cell.
    return f"{kind} {math.ceil(4 * math.log2(cell.needs.memory))}" if cell.needs.memory else kind


def _job_name(store: Store) -> str:
    return "fabfleet-" + store.run.id.replace(" ", "_")


def _jobs(slurm: Slurm, store: Store) -> list[Job]:
    """The run's tasks, on every cluster that took one of its arrays."""
    recorded = slurm.agent.call(ListArrayClusters(folder=store.remote_folder(_SOURCE)))
    clusters = {cluster for cluster in recorded if cluster is not None}
    if None in recorded or not recorded:
        for each in store.run.info.get("rounds", ()):
            for request in each["engine"].get("requests", {}).values():
                clusters.update(slurm.clusters_for(request["options"]))
    jobs: dict[tuple[str, str, int | None], Job] = {}
    for cluster in sorted(clusters or {""}):
        try:
            jobs |= {(job.cluster, job.id, job.task): job for job in slurm.jobs(_job_name(store), cluster)}
        except SlurmError:
            if recorded or len(clusters) < 2:  # of several clusters, sbatch passes over one that is down
                raise
    return list(jobs.values())


def _active(slurm: Slurm, store: Store) -> list[Job]:
    return [job for job in _jobs(slurm, store) if not job.ended]


def _belongs(job: Job, array: ArrayRecord) -> bool:
    return job.id == array["job"] and job.cluster == array.get("cluster", job.cluster)


def _cancel(slurm: Slurm, jobs: Set[tuple[str, str]]) -> None:
    """Each job is a cluster and an id."""
    for cluster in {cluster for cluster, _ in jobs}:
        slurm.cancel([job for where, job in jobs if where == cluster], cluster)


def _ask_to_end(slurm: Slurm, store: Store, grace: float) -> None:
    """Signals the tasks' pools and waits for them, since a cancelled job has only the site's KillWait."""
    deadline, pause = time.monotonic() + grace + 10, 0.2
    asked: set[tuple[str, str]] = set()
    while (jobs := _active(slurm, store)) and time.monotonic() < deadline:
        tasks = {(job.cluster, f"{job.id}_{job.task}"): job.state for job in jobs}
        _cancel(slurm, {task for task, state in tasks.items() if state == "PENDING"})
        running = {task for task, state in tasks.items() if state == "RUNNING"} - asked
        for cluster in {cluster for cluster, _ in running}:
            ids = [job for where, job in running if where == cluster]
            with contextlib.suppress(SlurmError):  # one has ended meanwhile
                slurm.run(
                    "scancel", "--quiet", "--batch", "--signal=INT", *ids, env={CLUSTER_VARIABLE: cluster}
                )
        asked |= running
        time.sleep(pause := min(5, pause * 1.5))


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
        self._code_folder = ""
        self._steps: LoginSteps | None = None
        self._held_back = 0
        """How many cells wait here for room in Slurm's queue."""

    def collect(self, *, last: bool = False) -> None:
        cursors = self._store.cursors.get(_SOURCE, {})
        request = Deliver(folder=self._folder, cursors=cursors, outputs=self._known_outputs, last=last)
        self._slurm.agent.stream(request, self._receiver)
        self._known_outputs = None

    def follow(self, tick: Tick, detach: bool) -> None:
        store = self._store
        queue_poll, disk_poll = _Backoff(), _Backoff(0.3, 10)
        steps = steps_for(store, self._engine.say, is_alone=True)
        self._steps = steps.begin(self._slurm.agent, _SOURCE) if steps else None
        arrays = self._submitted()
        jobs: list[Job] = []
        attempts: list[AttemptView] = []
        began, left = time.monotonic(), len(store.open_cells())
        while not store.is_stopped:
            store.dropped.catch_up()
            if queue_poll.is_due() and (seen := self._ask_slurm(is_first=not jobs)) is not None:
                jobs = seen
                active = [job for job in jobs if not job.ended]
                self._engine.running = _running(active)
                self.collect(last=not active)
                if self._submit_the_rest(arrays, active):
                    arrays = self._submitted()
                elif not active:
                    if self._steps:
                        self._steps.when_idle()
                    return self._explain_leftovers(arrays, jobs)
                if detach:
                    if self._held_back:
                        self._engine.took_all = False
                        self._engine.say("Those cells are submitted only while `watch` runs.")
                    return None
            elif disk_poll.is_due():
                self.collect()
                attempts = journals.running(store, self._slurm.agent, _SOURCE, details=False)
            done = self._collector.cells_closed
            if steps and self._steps and done + len(store.dropped.cells) >= left and not steps.has_ended:
                steps.has_ended = not store.open_cells()
                self._steps.claim_notify()  # the last task is waiting to hear of us
            seconds_left = (time.monotonic() - began) * (left - done) / done if done else None
            tick(Progress(self._engine.running, seconds_left, attempts=attempts))
            time.sleep(0.1)
        return None

    def _ask_slurm(self, is_first: bool) -> list[Job] | None:
        try:
            return _jobs(self._slurm, self._store)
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
        earlier = [array for array in arrays if array["round"] < store.round]
        stale = [(job, array) for job in active for array in earlier if _belongs(job, array)]
        _cancel(slurm, {(job.cluster, f"{job.id}_{job.task}") for job, _ in stale if job.state == "PENDING"})
        taken.update(
            cell for job, array in stale if job.state != "PENDING" for cell in array["tasks"][job.task or 0]
        )
        kinds: dict[str, list[int]] = defaultdict(list)
        for number in store.open_cells():
            if number not in taken:
                kinds[_kind(store.cells[number])].append(number)
        if not kinds:
            return False
        passed_values(names_in(store.header["recipes"]))
        self._code_folder = self._code_folder or self._code.supply(slurm.agent, _SOURCE)
        budget = self._engine.settings["tasks"] or _MOST_TASKS
        total = sum(map(len, kinds.values()))
        wanted = {
            kind: pack(store.cells, numbers, max(1, min(self._widest(kind), budget * len(numbers) // total)))
            for kind, numbers in kinds.items()
        }
        left, why = 0, ""
        for kind in kinds:
            tasks = wanted.pop(kind)
            if words := self._submit_what_fits(kind, tasks, list(map(len, wanted.values()))):
                left, why = left + len(kinds[kind]), words
        if left == total and not active:
            raise SlurmError(why)
        if left and not self._held_back:
            self._engine.say(
                f"Slurm takes no more tasks now, so {left:,} cells wait for room. It said: {why}"
            )
        self._held_back = left
        return left < total

    def _widest(self, kind: str) -> int:
        """Where sbatch chooses among clusters, trying the array shows what they take."""
        clusters = self._slurm.clusters_for(self._engine.settings["requests"][kind]["options"])
        if len(clusters) > 1 or clusters == ["all"]:
            return _MOST_TASKS
        if not (widest := self._slurm.max_array_size(clusters[0])):
            raise SlurmError("this Slurm has job arrays switched off (MaxArraySize is 0)")
        return widest

    def _submit_what_fits(self, kind: str, tasks: list[list[int]], later: list[int]) -> str | None:
        """Returns Slurm's words if it takes no task. `later` has the sizes of the arrays that share the room."""
        request, wanted = self._engine.settings["requests"][kind], len(tasks) + sum(later)
        numbers = [number for task in tasks for number in task]
        room, why = slurm_limits.room(self._slurm, request["options"], min(wanted, self._widest(kind)))
        count = min(room, max(1, min(room * len(tasks) // wanted, room - len(later)))) if why else len(tasks)
        while count:
            packed = tasks if count == len(tasks) else pack(self._store.cells, numbers, count)
            try:
                self._submit(packed, request, self._code_folder)
            except NodeError as error:
                if not slurm_limits.is_queue_full(str(error)):
                    raise
                count, why = count // 2, str(error)  # other jobs have taken the room since we asked
                continue
            if len(packed) < len(tasks):
                self._engine.say(
                    f"Slurm refuses {wanted:,} array tasks, so {len(numbers):,} cells are packed into "
                    f"{len(packed):,}. The time limit must cover up to {max(map(len, packed)):,} cells. "
                    f"It said: {why}"
                )
            return None
        return why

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
        if self._steps:
            self._steps.before_adding([queued for task in cells for queued in task])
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
        cut_short = [
            (array, task, left)
            for array in arrays
            for task, cells in enumerate(array["tasks"] if array["round"] == self._store.round else ())
            if (left := sum(map(self._store.is_open, cells)))
        ]
        self._engine.took_all = not cut_short
        for array, task, left in cut_short[:5]:
            words = self._slurm.agent.call(GetLastLine(folder=self._folder, name=array["name"], task=task))
            states = [job.state for job in jobs if _belongs(job, array) and job.task == task]
            state = states[0] if states else "no longer known to Slurm"
            self._engine.say(
                f"Slurm's task {array['job']}_{task} ended ({state}) with {left:,} of its cells not run. {words}"
            )
