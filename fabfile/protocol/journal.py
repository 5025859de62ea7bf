"""What a sweep stores: its plan on the controller, and a journal on each node."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict, Union, cast

from ..common.environment import CommandSpec
from ..common.json_lines import encode as encode
from .function import FunctionSpec
from .node import NodeSize, Resources

if TYPE_CHECKING:
    from .parents import Parents

# ---- A node's journal: one JSON list on each line, whose first item names the event
#
# A reader skips events that it does not know, and fields that follow the ones it knows. `FORMAT` rises only if older
# agents must refuse the whole journal.

FORMAT = 1
POOL_VERSION = 3
"""The version of today's pools. One of another version finishes its round, but gets no new one."""

HEARTBEAT = "alive.json"
HEARTBEAT_SECONDS = 10
"""A pool touches that file this often, so that other nodes on the same folder can tell that it runs."""

HOLD_SECONDS = 30
"""How long cells that are being moved wait for a controller that may have died."""

MOST_LOSSES = 3
"""How often a cell may be lost with its pool or its disk before it counts as the cause."""

SAVING_GRACE = 30.0
"""The seconds between SIGTERM and SIGKILL for cells that have a checkpoint."""

Cursor = list[int]
"""An offset in a journal, and a checksum of the bytes before it."""

Status = Literal["ok", "failed", "timeout", "stopped", "lost", "halted"]
DONE = ("ok", "halted")
"""The statuses of a row that is final and no failure. `stop_if` and `halving` halt a cell."""

Score = tuple[int, str, int, Union[float, None]]
"""For `halving`: a sweep file's position, a rung, a cell, and its metric there, or None if that was not finite."""


class StopIf(TypedDict):
    text: str
    python: str
    """The checked condition, for common/evaluator.py."""
    names: dict[str, str]
    """The metric that each of its variables stands for."""


class Halving(TypedDict):
    metric: str
    better: str
    along: str
    start: float
    keep: float


class _OptionalFileSettings(TypedDict, total=False):
    function: FunctionSpec
    result_file: str
    has_memory: bool
    shares_gpus: bool
    collect: list[str]
    """Globs, relative to `{out}`, for the files that come home unasked. The log always does."""
    depends: list[str]
    """Globs for the files that a program other than Python reads."""
    table: str
    """The CSV file that its `cells` come from."""
    parent_fields: list[str]
    """Set in a file with `from`: its placeholders that read `{parent.result}`."""
    needs_parent_out: bool
    needs_checkpoint: bool
    grace: float
    """Seconds between SIGTERM and SIGKILL."""
    pass_env: list[str]
    """The names of the variables in `pass_env`. agent/sweep/passed.py brings their values."""
    notify: CommandSpec
    notify_on: list[str]
    """The events that `notify` runs for. Without it, that is the end."""
    priority: str
    stop_if: StopIf
    halving: Halving
    max_failures: int
    """So many failed cells of the round in one journal count as a `stop`."""


class FileSettings(_OptionalFileSettings):
    """How the cells of one sweep file are run. It goes whole from the file to the plan and to each pool."""

    command: CommandSpec
    env: dict[str, list[str]]
    """Each value is literal text and placeholders' names in turn."""
    names: list[str]
    """The placeholders whose values the controller puts into each queued cell."""
    needs_out: bool
    cwd: str
    timeout: float | None
    retries: int
    has_cost: bool


def grace_of(file: FileSettings) -> float | None:
    """The seconds that a stopped cell gets to save its work, or None if it has nothing to save."""
    return file.get("grace", SAVING_GRACE if "needs_checkpoint" in file else None)


def longest_grace(files: Iterable[FileSettings | None]) -> float:
    """The longest grace of any of the files. Code that waits for cells to end must add it to its timeout."""
    return max((grace_of(file) or 0 for file in files if file), default=0)


class RoundRequest(NodeSize):
    """The part of a round's settings that the controller knows."""

    round: int
    code: str
    """The folder with the round's copy of the code."""
    configs: Sequence[FileSettings | None]
    """By sweep file. A Slurm task has only the settings of its own file."""


class _NodeSettings(TypedDict):
    cores: int
    env: dict[str, str]
    values: dict[str, str]
    """The placeholders that are the same for every cell on this node."""


class RoundSettings(RoundRequest, _NodeSettings, total=False):
    node: str
    """Set under Slurm and Dask, where only the task knows which node it runs on."""


def round_on_node(
    request: RoundRequest, state: str, cores: int, env: dict[str, str], values: dict[str, str]
) -> RoundSettings:
    """Completes a round's settings with the node's own. `state` is the workdir's .fabfleet/ folder."""
    return RoundSettings(
        round=request["round"],
        code=os.path.join(state, request["code"]),
        configs=request["configs"],
        slots=request["slots"],
        gpus=request["gpus"],
        cores=cores,
        env=env,
        values=values,
    )


def place_in_line(files: Iterable[FileSettings | None]) -> float:
    """The time from which a run's next cell counts as waiting. A high priority puts it before all others."""
    is_high = any(file and file.get("priority") == "high" for file in files)
    return time.time() - 1e9 * is_high


_resources = functools.lru_cache(maxsize=256, typed=True)(Resources)


class QueuedCell(NamedTuple):
    cell: int
    round: int
    cost: float
    slots: int
    gpus: float
    config: int
    values: dict[str, str]
    memory: int = 0

    @property
    def resources(self) -> Resources:
        return _resources(self.slots, self.memory, self.gpus)


_CELL_FIELDS = len(QueuedCell._fields)


def put_last(cost: float) -> float:
    """A `cost` for the queue that comes after every usual one, and keeps the order among such cells."""
    return -1 / (1 + cost)


def true_cost(queued: QueuedCell) -> float:
    return queued.cost if queued.cost >= 0 else -1 / queued.cost - 1


def read_queued_cell(fields: Sequence[Any]) -> QueuedCell:
    """Takes the list that JSON made of a queued cell. Fields that a later version added are skipped."""
    return QueuedCell(*fields[:_CELL_FIELDS])


def add_event(queued: QueuedCell) -> Add:
    """The event that queues a cell. It has the field `memory` only if the cell declares any."""
    return cast(Add, ("add", *(queued if queued.memory else queued[:-1])))


class AttemptDetails(TypedDict, total=False):
    """What is known of an attempt only if it got far enough."""

    exit_code: int
    wall_s: float
    max_rss_mb: float
    cause: Literal["memory"]
    last_line: str
    """The result's JSON, or a line that may be that."""
    note: str
    scores: dict[str, float | None]
    """By rung of `halving`, its metric there. The cells of later rounds are compared with these."""
    warnings: dict[str, int]
    """How many of each category Python raised. It is absent if there was none."""
    used: str
    """The id of the set of things that it used. See protocol/uses.py."""
    uses: list[str]
    """That set, the first time that a pool or a worker names it. The controller stores it apart."""
    pickled: str
    """What an executor's call returned or raised, in base64. It is empty if that is in a file instead."""
    result_missed: bool
    """Whether the note is about a result that was not taken."""
    refused: str
    """Why its function cannot be called here. The node then starts no more cells in that round."""
    files: bool
    """Whether it may have left a log or other files."""
    out_bytes: int
    """The size of the files in its `{out}`, which the node checks after a restart."""
    node: str
    """The node that it ran on. The controller fills it in where the node did not."""
    gpus: list[str]
    gpu_trial: bool
    """Whether the cell is tried on another GPU next, which does not count as one of its retries."""
    bad_gpus: list[str]
    """The GPUs that are set aside because this attempt passed."""
    incomplete: bool
    """Whether a fault kept some of its files from being fetched."""
    collect: list[str]
    """The globs of its sweep's `collect`. On the controller a record has them only if they left something out."""
    left_on: str
    """The node, or Slurm, that has files of it which were not fetched. The controller sets it."""
    resumed: bool
    """Whether its `{checkpoint}` had files when it began."""
    restarted: bool
    """Whether its `{checkpoint}` was empty, although the cell had started before."""
    code: str
    """What identifies its code, if that was not its round's. The controller sets it."""
    stored: list[int]
    """How many bytes the controller wrote for it, and when. They are checked after a restart."""


def add_note(details: AttemptDetails, note: str) -> None:
    details["note"] = f"{details['note']}; {note}" if "note" in details else note


class AttemptRecord(AttemptDetails):
    cell: int
    id: str
    round: int
    status: Status
    again: bool
    """Whether the cell was queued again."""
    started: float
    slot: int
    slots: int


def outcome_of(record: AttemptRecord) -> tuple[int, bool, float]:
    """For the scheduler: the cell, whether it passed, and its time. A halted cell's time says nothing, and is 0."""
    status = record["status"]
    return record["cell"], status in DONE, 0 if status == "halted" else record.get("wall_s", 0)


Format = tuple[Literal["format"], int]
Round = tuple[Literal["round"], RoundSettings]
Add = tuple[Literal["add"], int, int, float, int, float, int, dict[str, str]]
"""The fields of a QueuedCell follow the name."""
Renew = tuple[Literal["renew"], QueuedCell]
"""A running cell as a later round has it. Unless its attempt ends well, the cell goes on as this."""
Expect = tuple[Literal["expect"], int, list[Any]]
"""A round, and the agent that is readying it. While that lives, no cell of an earlier round starts."""
Hold = tuple[Literal["hold"], list[int], float]
"""These cells do not start while they move to another node. The pool releases them at the given time."""
Release = tuple[Literal["release"], list[int]]
Drop = tuple[Literal["drop"], list[int]]
"""These cells are removed, unless they have started."""
Cancel = tuple[Literal["cancel"], list[int]]
"""These cells are removed, and ended if they have started."""
Evict = tuple[Literal["evict"], list[int]]
"""These running cells are ended, and queued again."""
Claim = tuple[Literal["claim"], int, list[int]]
"""The worker in this slot has been given these cells, in place of those it had. They may end without a start."""
Start = tuple[Literal["start"], int, str, float, int]
"""The cell, the attempt's id, the time and the slot."""
End = tuple[Literal["end"], AttemptRecord]
Stop = tuple[Literal["stop"], int]
"""Every cell is cancelled, and that round accepts no more."""
Scored = tuple[Literal["scores"], int, list[Score]]
"""A round, and scores of its cells on any node."""

Event = Union[
    Format,
    Round,
    Add,
    Renew,
    Expect,
    Hold,
    Release,
    Drop,
    Cancel,
    Evict,
    Claim,
    Start,
    End,
    Stop,
    Scored,
]


# ---- What the controller stores about a sweep, beside the attempts' records.


class CodeVersion(TypedDict):
    commit: str | None
    dirty: bool | None
    fingerprint: str | None


class SeedRule(TypedDict, total=False):
    """A sweep file's `seed_by` and `seed`."""

    by: list[str]
    stream: int


class RoundFacts(TypedDict):
    """What a row says about the round that made it."""

    code: CodeVersion
    environment: str | None
    seeds: dict[str, SeedRule]
    paths: dict[str, str]
    """For each sweep file that has been renamed since, the path that it had then."""


class _Subset(TypedDict, total=False):
    earlier: list[RoundFacts]
    """The rounds before this one. Version 0.1 did not keep them."""
    seeds: dict[str, SeedRule]
    inputs: dict[str, list[str]]
    """Each sweep file's `inputs`."""
    parents: dict[str, Parents]
    """By sweep file that has `from`."""
    defaults: dict[str, dict[str, Any]]
    """By sweep file, the defaults of its function's parameters, as far as the source shows them."""
    holding: str
    """The ok rows that held under this round's code as it began, packed. A rebuilt run cannot judge them again."""
    pruned: list[int]
    """The cells whose rows `resume --prune` has moved out of the results."""
    environment: str
    """The content id of `project.environment`."""
    lock: str
    """The path of its lock, in the run's folder."""
    max_failures: int
    only: list[int]
    """The cells that the round runs, if `resume` chose some."""


class PlanHeader(_Subset):
    """The first line of plan.jsonl."""

    round: int
    engine: dict[str, Any]
    """The engine's name, the choice of nodes, and whatever that engine adds."""
    configs: dict[str, int]
    """By sweep file, its position in `recipes`."""
    recipes: list[FileSettings]
    shipped: list[str]
    """Files that go to the nodes even if they are ignored."""
    outputs: list[str]
    digest: str | None
    """The digest of the synced files, or None under --no-sync."""
    copy: str
    """The name of the folder that holds the round's code on each node."""
    code: CodeVersion


class FoundCode(TypedDict):
    """What a round under --no-sync runs: the files of the first node that was ready."""

    round: int
    node: str | None
    """None until a node has been asked."""
    hashes: dict[str, str]


class Withdrawal(TypedDict):
    """A line of records.jsonl which says that a failure no longer counts, because its node was at fault."""

    void: str
    """The attempt's id."""
    cell: int
