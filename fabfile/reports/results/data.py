"""The rows of one or several runs as one flat table, and the short names of its columns."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ...config.value import Value
from ...errors import suggest
from ...inventory.inventory import Inventory
from ...runs.flat_rows import flatten
from ...runs.folder import RunFolder
from ...sweep.rows.reader import Reader
from ...sweep.rows.store import Store
from ..stale import stale_lines
from ..text import plural

Row = dict[str, Any]
PARAMS, RESULT, WARNINGS = "params.", "result.", "warnings."
OWN = "row."
"""Names one of fabfleet's own fields, such as `run` or `status`, where the study uses that name too."""


def is_missing(value: Any) -> bool:
    return value is None or value != value


def is_amount(value: Any) -> bool:
    """A number or a boolean, which counts as 0 or 1. A whole number too large for a float is neither."""
    return type(value) in (float, bool) or (type(value) is int and abs(value) < 1e308)


def sort_key(value: Any) -> tuple[int, Any]:
    """Numbers first, then all else as text, and missing values last."""
    return (2, 0) if is_missing(value) else (0, value) if is_amount(value) else (1, str(value))


class Data:
    """A flat table.

    Each row has `run`, `name` and `status`, its parameters under `params.`, and its result under `result.`.
    """

    def __init__(self, rows: list[Row], notes: Sequence[str] = ()) -> None:
        self.rows = rows
        self.notes = list(notes)
        self.columns = list({key: None for keys in {tuple(row): None for row in self.rows} for key in keys})
        for key in [key for key in self.columns if key.startswith(WARNINGS)]:
            for row in rows:
                row.setdefault(key, 0)
        self.params = [key for key in self.columns if key.startswith(PARAMS)]
        self.fields = [key for key in self.columns if key == "result" or key.startswith(RESULT)]
        self.has_several_runs = len({row["run"] for row in rows}) > 1

    def resolve(self, name: str, first: str = PARAMS) -> str | None:
        """The column that a short name means: a parameter, a field of the result or one of ours.

        The prefix `first` wins a tie.
        """
        keys = [first + name, PARAMS + name, RESULT + name, name]
        if name.startswith(OWN):
            keys += [f"_{name.removeprefix(OWN)}", name.removeprefix(OWN)]  # see `own_field`
        return next((key for key in keys if key in self.columns), None)

    def key(self, given: Value, first: str = PARAMS) -> str:
        name = given.text().strip()
        if key := self.resolve(name, first):
            return key
        raise given.error(f"no row has '{name}'. {suggest(name, self.names)}")

    @property
    def names(self) -> list[str]:
        return [self.label(key) for key in self.columns if not key.startswith("_")]

    def label(self, key: str) -> str:
        """A column's short name, unless another column has the same."""
        short = _short(key)
        rivals = [other for other in self.columns if other != key and _short(other) == short]
        return key if rivals and not (key.startswith(PARAMS) and short not in rivals) else short

    def varying(self, keys: Sequence[str]) -> list[str]:
        return [key for key in keys if any(row.get(key) != self.rows[0].get(key) for row in self.rows)]

    def numeric_fields(self) -> list[str]:
        """The fields of the results that hold numbers, less those that only repeat a parameter."""
        return [
            key
            for key in self.fields
            if PARAMS + _short(key) not in self.params and any(is_amount(row.get(key)) for row in self.rows)
        ]


def _short(key: str) -> str:
    return key.removeprefix(PARAMS) if key.startswith(PARAMS) else key.removeprefix(RESULT)


def read_runs(runs: Sequence[RunFolder], read: Callable[[RunFolder, list[str]], Iterable[Row]]) -> Data:
    """Joins runs into one table. `read` gives a run's rows, and adds to the notes."""
    notes: list[str] = []
    return Data([row for run in runs for row in read(run, notes)], notes)


def sweep_rows(run: RunFolder, notes: list[str], inventory: Inventory | None = None) -> Iterator[Row]:
    """A sweep's flat rows, with notes on what they leave out.

    With `inventory`, rows are stale by the project as it is now.
    """
    reader = Reader(Store(run), inventory)
    numbers, counts = reader.finished(), reader.counts()
    if counts.queued:
        notes.append(f"{run.name}: {counts.queued:,} of {plural(counts.total, 'cell')} have not finished.")
    if counts.halted:
        halted = f"{counts.halted:,} of {plural(counts.total, 'cell')} were halted"
        notes.append(f"{run.name}: {halted}. Statistics leave them out, and they sort last.")
    if counts.dropped:
        notes.append(f"{run.name}: {counts.dropped:,} of {plural(counts.total, 'cell')} were dropped.")
    if retired := sum(
        reader.cells[n].retired and not reader.cells[n].is_replaced for n in reader.store.records.verdicts
    ):
        gone = (
            "that later calls have replaced" if reader.store.is_executor else "that its files no longer have"
        )
        notes.append(f"{run.name}: this leaves out {plural(retired, 'cell')} {gone}.")
    notes += [f"{run.name}: {line}" for line in stale_lines(reader)]
    return reader.flat_rows(numbers)


def benchmark_rows(run: RunFolder, notes: list[str]) -> Iterator[Row]:
    from ...bench import rows
    from ...bench.summary import numbers_of

    out = rows.out_of(run)
    good = rows.read_rows(out)
    made_good = {(rows.identity_of(row), row["repeat"]) for row in good}
    failed = {(rows.identity_of(row), row["repeat"]): row for row in rows.read_rows(rows.failed_path(out))}
    if left := sum(run.info.get("counts", {}).get(key, 0) for key in ("queued", "running")):
        notes.append(f"{run.name}: {plural(left, 'repeat')} have not finished.")
    for status, chosen in (("ok", good), ("failed", [failed[key] for key in failed if key not in made_good])):
        for row in chosen:
            name = f"design{row['design_index']}-repeat{row['repeat']}"
            own = {
                "run": run.name,
                "name": name,
                "status": status,
                "design_index": row["design_index"],
                "repeat": row["repeat"],
            }
            flatten(rows.design_of(row), "params", own)
            yield own | {RESULT + key: value for key, value in numbers_of(row).items() if status == "ok"}
