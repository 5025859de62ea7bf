"""`results --diff`: matches the rows of two runs by their parameters, and tells which changed and by how much."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...config.value import Section
from ...errors import InputError
from ...protocol.sweep import LOG_NAME
from ...runs.flat_rows import one_version, own_field
from ...runs.folder import RunFolder
from ...sweep.rows.compare import MISSING, Comparison, Mismatch, read_comparison
from ...sweep.rows.history import read_round
from ...sweep.rows.store import Store
from ..tables import some_names
from ..text import plural, printable
from .data import PARAMS, Data, Row, is_amount, is_missing
from .fields import Fields, key_of, split_list
from .groups import PARTNER, group_rows, identities, identity
from .layout import Column
from .query import Results, chosen_rows, finish
from .statistics import error_of, value_of
from .summary import Table

_MOST_FILES = 20


class _Pair(NamedTuple):
    old: Row
    new: Row
    changes: list[Mismatch]


class Side:
    """The old or the new rows, and the run that has their files and code."""

    def __init__(self, run: RunFolder, rows: Iterable[Row]) -> None:
        self.rows = list(rows)
        self._store = Store(run)
        self._hashes: dict[int, dict[str, object]] = {}

    def folder_of(self, row: Row) -> Path:
        return Path(row.get("_folder") or self._store.run.path / "cells" / row["name"])

    def not_compared(self) -> set[str]:
        """The files to skip. A log has times and paths, and a `result_file` is compared as the result."""
        return {LOG_NAME, *(file.get("result_file", "") for file in self._store.header["recipes"])}

    def code_of(self, row: Row) -> dict[str, object]:
        """By path, what identifies each file of the row's round. It is empty if the run has not kept them."""
        round = own_field(row, "round") or self._store.round
        if round not in self._hashes:
            record = read_round(self._store, round)
            code = self._store.code_of(record["header"]) if record else None
            self._hashes[round] = {}
            if code and code.archive.exists():
                own = {
                    each.name: hashlib.sha256(data).digest()
                    for each, data in code.members()
                    if not each.isdir()
                }
                self._hashes[round] = {**own, **code.large}
        return self._hashes[round]


def diff(old: Side, new: Side, options: Section, notes: list[str]) -> Results:
    """A line for each value that differs or, with `--by`, for each group."""
    for flag in ("across", "versus"):
        if flag in options:
            raise InputError(f"--diff compares old with new, so it does not go with --{flag}")
    if not old.rows or not new.rows:
        return Results([], [], [*notes, f"There is no {'new' if old.rows else 'old'} row to compare."])
    comparison, without = read_comparison(options), old.not_compared() | new.not_compared()
    fields = Fields(Data([*old.rows, *new.rows]), options)
    data = fields.data
    notes += fields.notes
    chosen = set(map(id, chosen_rows(data, options, notes)))
    pairs: list[_Pair] = []
    alone: dict[str, list[str]] = {"old": [], "new": []}
    for was, now in _matched(data, data.rows[: len(old.rows)], data.rows[len(old.rows) :]):
        if id(was) not in chosen and id(now) not in chosen:
            continue
        if was and now:
            changes = list(_changes(data, fields.keys or data.fields, was, now, comparison))
            if not fields.keys and was["status"] == now["status"]:
                files = comparison.folders(old.folder_of(was), new.folder_of(now), None, without)
                changes += itertools.islice(files, _MOST_FILES)
            pairs.append(_Pair(was, now, changes))
        elif row := was or now:
            alone["old" if was else "new"].append(row["name"])
    changed = sum(bool(pair.changes) for pair in pairs)
    notes.append(f"{changed:,} of {plural(len(pairs), 'matching row')} changed.")
    notes += [f"Only among the {side} rows: {some_names(names)}." for side, names in alone.items() if names]
    if edited := _edited_files(old, new, pairs):
        more = f" and {len(edited) - _MOST_FILES:,} more" * (len(edited) > _MOST_FILES)
        notes.append(printable(f"The project's files that differ: {', '.join(edited[:_MOST_FILES])}{more}."))
    is_grouped = any(flag in options for flag in ("by", "stat", "mcse"))
    return finish(_by_group(fields, pairs, options, notes) if is_grouped else _by_row(pairs), options, notes)


def _matched(data: Data, old: list[Row], new: list[Row]) -> Iterator[tuple[Row | None, Row | None]]:
    """Pairs old and new rows by their parameters, and replicates in their order.

    A parameter that only one side has is skipped, unless it varies there.
    """

    def counts(key: str) -> bool:
        sides = [{identity(row[key]) for row in rows if key in row} for rows in (old, new)]
        if key == "config":  # it tells cells apart only if the sweep files have kept their names
            return len(sides[0] & sides[1]) > 1
        return all(sides) or any(len(values) > 1 for values in sides)

    keys = list(filter(counts, ["config", *data.params]))
    left = dict(zip(identities(old, keys), old, strict=True))
    for same, row in zip(identities(new, keys), new, strict=True):
        yield left.pop(same, None), row
    yield from ((row, None) for row in left.values())


def _edited_files(old: Side, new: Side, pairs: list[_Pair]) -> list[str]:
    edited = set()
    by_rounds = {(own_field(each.old, "round"), own_field(each.new, "round")): each for each in pairs}
    for pair in by_rounds.values():
        if (was := old.code_of(pair.old)) and (now := new.code_of(pair.new)):
            edited |= {path for path in was.keys() | now.keys() if was.get(path) != now.get(path)}
    return sorted(edited)


def _changes(data: Data, keys: list[str], old: Row, new: Row, comparison: Comparison) -> Iterator[Mismatch]:
    if old["status"] != new["status"]:
        yield "status", old["status"], new["status"]
        return
    for key in keys:
        was, now = old.get(key, MISSING), new.get(key, MISSING)
        for name, *values in comparison.values(was, now, key):
            yield name.replace(key, data.label(key), 1), values[0], values[1]


def _by_row(pairs: list[_Pair]) -> Table:
    rows = []
    for pair in pairs:
        for what, was, now in pair.changes:
            are_numbers = all(
                is_amount(each) and type(each) is not bool and not is_missing(each) for each in (was, now)
            )
            change = now - was if are_numbers else None
            percent = 100 * change / abs(was) if change is not None and was else None
            rows.append([pair.new["name"], what, was, now, change, percent])
    names = ["name", "what", "old", "new", "change", "percent"] if rows else []
    return Table(names, [dict(zip(names, row, strict=True)) for row in rows], [Column(n, n) for n in names])


def _by_group(fields: Fields, pairs: list[_Pair], options: Section, notes: list[str]) -> Table:
    """Each statistic before and after, from the rows that have a value on both sides."""
    data = fields.data
    by = [key_of(data, each, PARAMS) for each in split_list(options, "by")]
    labels, measures = list(map(data.label, by)), fields.of_each_field()
    table = Table([], [], [Column(label, label, is_exact=True) for label in labels])
    table.columns += [Column(name, name) for name in ("rows", "changed")]
    table.caption = [
        "Monte Carlo standard errors are in brackets. That of a change is of the paired differences."
    ]
    stems = [each.name or f"{data.label(each.key)}_{each.stat}" for each in measures]
    for measure, stem in zip(measures, stems, strict=True):
        over = measure.name or f"{data.label(measure.key)} {measure.stat}"
        table.columns += [
            Column(f"{stem}_{side}", side, over, f"{stem}_{side}_mcse") for side in ("old", "new", "change")
        ]
    table.names = [name for column in table.columns for name in (column.name, column.error) if name]
    rows = [
        pair.new
        | {"status": "ok", "_changed": bool(pair.changes), PARTNER: pair.old if _are_ok(pair) else None}
        for pair in pairs
    ]
    groups = group_rows(rows, by)
    for group in groups:
        group.ok = _one_version_a_side(group.ok)
    if left_out := len(rows) - sum(len(group.ok) for group in groups):
        notes.append(
            f"Each figure is of one version of the code, which leaves out {plural(left_out, 'row')}."
        )
    for group in groups:
        values: list[Any] = [*group.keys, len(group.ok), sum(row["_changed"] for row in group.ok)]
        for each in measures:
            new, old = group.numbers(each.key)
            for numbers in ((old or [], None), (new, None), (new, old)):
                values += [value_of(each.stat, *numbers), error_of(each.stat, *numbers)]
        table.rows.append(dict(zip(table.names, values, strict=True)))
    return table


def _one_version_a_side(rows: list[Row]) -> list[Row]:
    """Those of a group's new rows that may share a statistic, and whose old partners may too."""
    rows = one_version(rows)[0]
    olds = [row[PARTNER] for row in rows if row[PARTNER]]
    if not one_version(olds)[1]:
        return rows
    # A cell that was added after an edit is its own partner, and says nothing about the code before that.
    redone = [old for row in rows if (old := row[PARTNER]) and _origin(old) != _origin(row)]
    used = set(map(id, one_version(redone or olds)[0]))
    return [row for row in rows if not row[PARTNER] or id(row[PARTNER]) in used]


def _origin(row: Row) -> tuple[str, float]:
    return row["run"], row["started"]


def _are_ok(pair: _Pair) -> bool:
    return bool(pair.old["status"] == pair.new["status"] == "ok")
