"""All that the controller knows about what older releases stored. agent/migrate.py is the nodes' half.

A stored file is brought up to date in memory as it is read, so a folder that is read-only opens too. The file itself
changes only when a task would have written it anyway.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..common.files import make_private
from ..common.process_table import is_certainly_alive
from ..errors import FleetError, InputError
from ..protocol.journal import CodeVersion, PlanHeader, RoundFacts
from .record import RunRecord

if TYPE_CHECKING:
    from ..deploy.tree import Tree
    from ..protocol.gang import RunDescription, StoredGang

_ARCHIVE = "code.tar.gz"
"""Where 0.1 kept the code of the round that was under way, below state/."""


def upgrade_record(stored: Any) -> RunRecord:
    """Brings a parsed run.json up to date."""
    record: RunRecord = stored
    if "counts" in record:
        record["counts"].setdefault("dropped", 0)
        record["counts"].setdefault("halted", 0)
    if is_only_a_plan(record):
        record["notified"] = len(record.get("rounds", ()))  # Nothing has run, so no `notify` is due.
    return record


def is_only_a_plan(record: RunRecord) -> bool:
    """Whether an older `scatter --plan` made this run, which has run nothing until `resume` starts it."""
    return record.get("state") == "planned"


def refuse_a_plan(record: RunRecord, name: str) -> None:
    if is_only_a_plan(record):
        raise InputError(f"the run {name} is only a plan. Start it with: resume --run {name}")


def refuse_old_controller(record: RunRecord, name: str) -> None:
    """Refuses `stop` for a benchmark that 0.1 is running, since that controller does not look for the stop mark."""
    identity: Any = record.get("controller")
    if identity and is_certainly_alive(identity):
        raise FleetError(
            f"fabfleet 0.1 is running {name}, and stop cannot reach it. "
            f"Press Ctrl-C there, or run: kill {identity[0]}"
        )


def close_old_runs(results: Path) -> None:
    """Makes each run's state private, since older releases left its code and plan readable by other accounts."""
    for run in results.iterdir():
        if os.path.isfile(run / "state" / "run.json"):
            make_private(str(run / "state"))


def upgrade_header(header: PlanHeader, record: RunRecord) -> PlanHeader:
    """Brings the first line of plan.jsonl up to date. 0.1 noted the code of earlier rounds only in run.json."""
    if "earlier" not in header:
        codes = [
            CodeVersion(commit=each["commit"], dirty=each["dirty"], fingerprint=each["fingerprint"])
            for each in record.get("rounds", ())
        ]
        if len(codes) < header["round"]:  # A rebuilt folder does not list every round.
            codes = [CodeVersion(commit=None, dirty=None, fingerprint=None)] * header["round"]
        header["earlier"] = [
            RoundFacts(code=code, environment=None, seeds={}, paths={})
            for code in codes[: header["round"] - 1]
        ]
    return header


def old_fingerprint(tree: Tree, paths: set[str]) -> str:
    """The `code` that releases up to 0.2 gave rows. They hashed large files in the same way as small ones."""
    return tree.hash_of(paths)


def _has_old_round(state: Path) -> bool:
    """Whether 0.1 began the sweep's latest round."""
    with (state / "plan.jsonl").open("rb") as file:
        return "earlier" not in json.loads(file.readline())


def archive_of_round(state: Path, usual: Path) -> Path:
    """The archive that holds the code of the sweep's latest round."""
    return state / _ARCHIVE if (state / _ARCHIVE).exists() and _has_old_round(state) else usual


def remove_leftovers(state: Path) -> None:
    """Removes the code archive that 0.1 kept. Call it once a sweep's round has ended."""
    (state / _ARCHIVE).unlink(missing_ok=True)


def describe_gang(stored: StoredGang, alias: str) -> RunDescription:
    """A gang's description, guessed if the node has none. 0.1 kept no description on a node.

    Its ids end in a random part, and only launches have other roles.
    """
    is_launch = any(not process.startswith("worker-") for process in stored["report"]["codes"])
    return stored["description"] or {
        "id": stored["id"],
        "name": stored["id"].rpartition("-")[0],
        "kind": "launch" if is_launch else "workers",
        "created": stored["created"],
        "nodes": [alias],
    }
