"""Reads a sweep's rows and states from its folder, for the command line, the library and the dashboard alike."""

from __future__ import annotations

import contextlib
import gc
import itertools
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypedDict

from ...common.json_lines import parse_start
from ...common.logs import latest_metrics, log_tail
from ...common.trees import plain_size, read_plain
from ...inventory.inventory import Inventory
from ...protocol.journal import DONE, AttemptRecord, RoundFacts
from ...protocol.sweep import LOG_NAME
from ...runs.flat_rows import HOLDS, flatten
from ...runs.folder import RunFolder
from ...runs.handle import Counts
from ..definition.cells import Cell
from .history import facts_by_round, path_then
from .records import AttemptSummary, Records
from .stale_rows import StaleRows
from .store import Store

PROVENANCE_COLUMNS = ("seed", "round", "code", "environment", "current", "stale")
"""The columns that come last in results.csv, so that scripts which count columns keep working."""

_DEEPEST_RESULT = 100
_JUDGED_SECONDS = 3
"""A following reader looks at the project's files at most this often."""


class _OptionalFields(TypedDict, total=False):
    gpus: list[str]
    kept: bool
    """Whether `resume --keep` has accepted it for later code than its own."""
    cause: str
    resumed: bool
    restarted: bool
    began_code: str | None
    """The code that began its checkpoint, if an earlier round did."""
    note: str
    warnings: dict[str, int]
    """How many of each category Python raised."""


class Row(_OptionalFields):
    """A line of results.jsonl."""

    config: str
    cell: int
    name: str
    params: dict[str, Any]
    status: str
    exit_code: int | None
    node: str
    attempts: int
    started: float
    wall_s: float | None
    max_rss_mb: float | None
    result: Any
    seed: Any
    round: int
    code: str | None
    environment: str | None
    current: bool
    stale: bool


class Reader:
    """Reads one sweep.

    A cell is known by its number, which is its place in the plan. A result is parsed only when it is asked for.
    """

    def __init__(self, store: Store, inventory: Inventory | None = None) -> None:
        """With `inventory`, rows are stale by the project as it is now, and otherwise by the run's latest round."""
        self.store = store
        self._inventory = inventory
        self._plan_version: object = "unread"
        self._dropped: set[int] = set()
        self._known = 0
        self._stale_rows: StaleRows | None = None
        self._judged_at = 0.0

    @classmethod
    def following(cls, folder: RunFolder, inventory: Inventory | None = None) -> Reader:
        """Returns a reader for repeated use. It reads nothing large until the first `refresh`."""
        return cls(Store(folder), inventory)

    def refresh(self) -> set[int] | None:
        """Reads what was added since the last call, and returns the cells that this has changed.

        Returns None if the plan is new, as it is at the first call. Any cell may then have changed.
        """
        folder = self.store.run
        folder.reload()
        if time.monotonic() > self._judged_at + _JUDGED_SECONDS:
            self._stale_rows = None
        if (version := _version_of(folder.state / "plan.jsonl")) != self._plan_version:
            store = Store(folder)
            with _no_garbage_collection():
                self._known = len(store.cells)
                store.records = Records(folder.state / "records.jsonl", keeps_attempts=True)
            self.store, self._plan_version, self._dropped = store, version, set(store.dropped.cells)
            self._stale_rows = None
            return None
        vars(self.store).pop("cursors", None)
        self.store.dropped.catch_up()
        changed = self.store.records.read_on() | (self.store.dropped.cells ^ self._dropped)
        self._dropped = set(self.store.dropped.cells)
        # A record may come from a round whose plan is newer than the one that was read.
        return {number for number in changed if number < self._known}

    @property
    def cells(self) -> list[Cell]:
        return self.store.cells

    @property
    def numbers(self) -> list[int]:
        """The cells that the sweep files still have, in the order of the plan."""
        return [number for number, cell in enumerate(self.cells) if not cell.retired]

    def finished(self, *, current: bool = True) -> list[int]:
        """The numbers of the table's rows, in order. Without `current`, also of the cells that the files have lost.

        For a cell that waits to run again, this is the number of its earlier row.
        """
        cells, replaced = self.cells, self.store.replaced
        shown = [
            n
            for n in self.store.records.verdicts
            if not ((cell := cells[n]).past and cell.is_replaced) and not (current and cell.retired)
        ]
        shown += [n for n in replaced.stand_ins() if not (current and cells[replaced.successors[n]].retired)]
        return self._in_order(shown)

    def replaced(self) -> list[int]:
        """The earlier ok rows that the table no longer shows, until they are pruned."""
        replaced = self.store.replaced
        return self._in_order(number for number in replaced.ok_rows() if not replaced.stands_in(number))

    def before(self) -> list[int]:
        """The table as it was: each current row, or in its place the row that it has replaced."""
        cells, replaced = self.cells, self.store.replaced
        earlier = {cells[n].name: n for n in replaced.ok_rows() if not replaced.stands_in(n)}
        return [n if replaced.stands_in(n) else earlier.get(cells[n].name, n) for n in self.finished()]

    def _in_order(self, numbers: Iterable[int]) -> list[int]:
        cells = self.cells
        return sorted(numbers, key=lambda n: (cells[n].config, cells[n].index, n))

    @property
    def stale_rows(self) -> StaleRows:
        if not self._stale_rows:
            self._stale_rows = StaleRows.in_project(self.store, self._inventory)
            self._judged_at = time.monotonic()
        return self._stale_rows

    def stale(self) -> dict[int, tuple[str, ...]]:
        """By current cell whose row is stale, what has changed. That includes cells that wait to run again."""
        successors = self.store.replaced.successors
        cells, verdicts = self.cells, self.store.records.verdicts
        current = [number for number in verdicts if not cells[number].retired]
        current += [n for n in self.store.replaced.stand_ins() if not cells[successors[n]].retired]
        rows = self.stale_rows.among(current)
        return {successors.get(number, number): reasons for number, reasons in rows.items()}

    def state(self, number: int) -> str:
        """`ok`, `failed`, `timeout`, `dropped` or `queued`. Only the nodes know whether a queued cell is running."""
        return "failed" if self.store.is_refused(number) else self.store.state_of(number)

    def counts(self) -> Counts:
        return self.store.counts(self.store.refusals())

    def attempt(self, number: int) -> AttemptSummary | None:
        """Where, when and how the cell last ran. None if it has not run, or is queued to run again."""
        records, verdict = self.store.records, self.store.latest_attempt(number)
        if not verdict or (verdict.status not in DONE and self.state(number) == "queued"):
            return None
        for kept in records.kept.get(number, ()):
            if kept.offset == verdict.offset:
                return kept
        return AttemptSummary.of(records.at(verdict.offset), verdict.offset)

    def attempts(self, number: int) -> list[AttemptSummary]:
        """Every collected attempt of the cell, oldest first. Only a `following` reader keeps them."""
        return self.store.records.kept.get(number, [])

    def last_line(self, number: int) -> str:
        """The line that the cell's result is taken from. It is empty if there is none."""
        if not (attempt := self.attempt(number)):
            return ""
        return self.store.latest_record(number)["last_line"] if attempt.line is None else attempt.line

    def result(self, number: int) -> Any:
        return parse_result(line) if (line := self.last_line(number)) else None

    def log_path(self, number: int, attempt: AttemptSummary | None = None) -> Path:
        """The log of one attempt, by default the cell's latest."""
        return self.store.log_path(number, attempt and attempt.id)

    def end_of_log(self, number: int, lines: int) -> list[str]:
        """The last lines that the attempt behind the cell's row printed."""
        path = str(self.store.cell_folder(number) / LOG_NAME)
        tail = b"".join(read_plain(path, max(0, (plain_size(path) or 0) - 200 * lines)))
        return tail.decode(errors="replace").rstrip().splitlines()[-lines:]

    def rows(self, numbers: Iterable[int] | None = None) -> Iterator[Row]:
        """The rows of these cells, or else all current rows."""
        return itertools.chain.from_iterable(self.rows_in_batches(numbers))

    def rows_in_batches(self, numbers: Iterable[int] | None = None) -> Iterator[list[Row]]:
        """The same rows, in lists that take little memory."""
        records, rounds = self.store.records, facts_by_round(self.store)
        numbers = self.finished() if numbers is None else numbers
        # A row may have been withdrawn meanwhile.
        offsets = (verdict.offset for number in numbers if (verdict := records.verdicts.get(number)))
        for batch in records.batches_at(offsets):
            yield list(self._rows_of(batch, rounds))

    def _rows_of(self, batch: list[AttemptRecord], rounds: list[RoundFacts]) -> Iterator[Row]:
        records, cells = self.store.records, self.cells
        replaced, why = self.store.replaced, self.stale_rows.why
        for record in batch:
            number, round = record["cell"], record["round"]
            cell = cells[number]
            facts = rounds[min(round, len(rounds)) - 1]  # a newer round may have begun meanwhile
            params = cell.params
            rule = facts["seeds"].get(path_then(facts, cell.config)) if facts["seeds"] else None
            row: Row = {
                "config": cell.config,
                "cell": cell.index,
                "name": cell.name,
                "params": params,
                "status": record["status"],
                "exit_code": record.get("exit_code"),
                "node": record["node"],
                "attempts": records.attempts[number],
                "started": record["started"],
                "wall_s": record.get("wall_s"),
                "max_rss_mb": record.get("max_rss_mb"),
                "result": parse_result(record["last_line"]) if "last_line" in record else None,
                "seed": params["seed"] if "seed" in params else cell.seed_under(rule),
                "round": round,
                "code": record.get("code", facts["code"]["fingerprint"]),
                "environment": facts["environment"],
                "current": not (
                    cells[replaced.successors[number]] if cell.past and replaced.stands_in(number) else cell
                ).retired,
                "stale": record["status"] in DONE and bool(why(number)),
            }
            if cell.past and "kept" in cell.past:
                row["kept"] = True
            if "gpus" in record:
                row["gpus"] = record["gpus"]
            if "cause" in record:
                row["cause"] = record["cause"]
            if "resumed" in record:
                row["resumed"], row["restarted"] = record["resumed"], record["restarted"]
                began = records.began.get(number) or (cell.past or {}).get("began", round)
                if record["resumed"] and began < round:
                    row["began_code"] = rounds[min(began, len(rounds)) - 1]["code"]["fingerprint"]
            if "note" in record:
                row["note"] = record["note"]
            if "warnings" in record:
                row["warnings"] = record["warnings"]
            yield row

    def flat_rows(self, numbers: Iterable[int] | None = None) -> Iterator[dict[str, Any]]:
        """The same rows with the run's name, and with nested keys as columns such as `params.n` and `result.loss`."""
        numbers = [
            n for n in (self.finished() if numbers is None else numbers) if n in self.store.records.verdicts
        ]
        versions = self.stale_rows.versions(numbers)
        for number, row in zip(numbers, self.rows(numbers), strict=True):
            flat: dict[str, Any] = {"run": self.store.run.name, **row}
            if number in versions:
                flat[HOLDS] = versions[number]
            if self.cells[number].is_replaced:
                flat["_folder"] = str(self.store.cell_folder(number))
            params, result = flat.pop("params"), flat.pop("result")
            flat["warnings"] = sum(row.get("warnings", {}).values())
            flatten(row.get("warnings"), "warnings", flat)
            # The study's own `seed` or `round` keeps its short name.
            for key in (*PROVENANCE_COLUMNS, "warnings"):
                if key in params or (isinstance(result, dict) and key in result):
                    flat[f"_{key}"] = flat.pop(key)
            yield flatten(result, "result", flatten(params, "params", flat))

    def stopped_rows(self) -> Iterator[dict[str, Any]]:
        """Flat rows for the stopped cells that have no row, with the last metrics that each printed as its result."""
        store, shown = self.store, {self.cells[number].name for number in self.finished()}
        for number in sorted(store.records.cut_short):
            cell, last = self.cells[number], store.stopped_attempt(number)
            if not last or cell.retired or cell.name in shown:
                continue
            if metrics := latest_metrics(log_tail(str(store.log_path(number)))):
                row = {"run": store.run.name, "config": cell.config, "cell": cell.index, "name": cell.name}
                row |= {"status": "stopped", "node": last.node, "wall_s": last.wall}
                yield flatten(metrics, "result", flatten(cell.params, "params", row))


def parse_result(line: str) -> Any:
    """Parses a result.

    Returns None for a line that is not JSON, or is nested too deeply for the tools that read it later.
    """
    try:
        result, end = parse_start(line := line.strip(" \t\n\r"))
        if end < len(line):
            return None
        may_be_deep = len(line) > _DEEPEST_RESULT and line.count("[") + line.count("{") > _DEEPEST_RESULT
        return None if may_be_deep and _depth(result) > _DEEPEST_RESULT else result
    except (ValueError, RecursionError):
        return None


def _depth(value: Any) -> int:
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(_depth, children), default=0)


def _version_of(path: Path) -> tuple[int, int] | None:
    with contextlib.suppress(FileNotFoundError):
        info = path.stat()
        return info.st_ino, info.st_mtime_ns
    return None


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Turns the garbage collector off.

    A large run makes many objects and no cycles, and searching them takes a fifth of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
