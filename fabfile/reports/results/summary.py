"""The table of statistics for groups of rows."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...config.value import Section
from ...errors import InputError
from ...runs.flat_rows import HOLDS, one_version, own_field
from ..text import plural
from .data import PARAMS, Data, Row
from .fields import Fields, Measure, key_of, split_list
from .groups import Group, Versus, group_rows, identity, label_of
from .layout import Column, Count
from .plot import PlotData, Series

_MOST_ACROSS = 100
_TELLS_VERSIONS_APART = {"stale", "code", "round"}


@dataclass
class Table:
    """A table before it is laid out.

    The rows have all digits and every count. The other fields say how to show them.
    """

    names: list[str]
    rows: list[Row]
    columns: list[Column]
    counts: list[Count] = field(default_factory=list)
    caption: list[str] = field(default_factory=list)
    aliases: dict[str, str] = field(default_factory=dict)
    """The other names by which `--sort` knows a column."""
    plot: PlotData | None = None


def of_one_version(rows: list[Row], by: list[str], notes: list[str]) -> list[Row]:
    """Leaves out the rows that would bring a second version of the code into their group's statistics."""
    if _TELLS_VERSIONS_APART.intersection(by) or not any(HOLDS in row for row in rows):
        return rows
    outdated = [old for group in group_rows(rows, by) if (old := _outdated(group.ok))]
    if not (left_out := {id(row) for old in outdated for row in old}):
        return rows
    notes.append(
        f"Only the new rows count in {plural(len(outdated), 'group')}, which leaves out "
        f"{plural(len(left_out), 'stale row')}. resume runs them again, and --where stale shows them."
    )
    return [row for row in rows if id(row) not in left_out]


def _outdated(rows: list[Row]) -> list[Row]:
    """A group's rows of older code.

    Versions can be told apart only within a run, so beside an all-fresh run every stale row is.
    """
    by_run = [group.ok for group in group_rows(rows, ["run"])]
    if len(by_run) > 1 and any(not any(own_field(row, "stale") for row in own) for own in by_run):
        return [row for row in rows if own_field(row, "stale")]
    return [row for own in by_run for row in one_version(own)[1]]


class Summary:
    def __init__(self, fields: Fields, options: Section) -> None:
        self._data = data = fields.data
        self._across = _keys(data, options, "across")
        self._versus = Versus(data, split_list(options, "versus")) if "versus" in options else None
        by = [*_keys(data, options, "by"), *(self._versus.values if self._versus else ())]
        self._by = [key for key in dict.fromkeys(by) if key not in self._across]
        self._stats = fields.measures or [Measure("mean")]
        self._has_errors = "mcse" in options
        self._has_sem = not fields.measures and not self._has_errors
        """Without --stat there is the mean, and its `sem` is shown as its error."""
        self._measures = fields.of_each_field()
        self._used = list(dict.fromkeys(each.key for each in self._measures))

    def table(self, rows: list[Row], notes: list[str]) -> Table:
        keys = [*self._by, *self._across]
        rows = of_one_version(rows, keys, notes)
        if self._versus:
            rows = self._versus.pair(rows, notes)
        groups = group_rows(rows, keys)
        labels = list(map(self._data.label, self._by))
        table = Table(labels.copy(), [], [Column(label, label, is_exact=True) for label in labels])
        across = group_rows(rows, self._across) if self._across else ()
        sides = {_same(group.keys): group.keys for group in across} or {(): []}
        if len(sides) > _MOST_ACROSS:
            raise InputError(
                f"--across would make {len(sides):,} columns of each figure. Use --by for that key."
            )
        makers = self._add_columns(
            table, {same: ", ".join(map(label_of, own)) for same, own in sides.items()}
        )
        lines: dict[tuple[Any, ...], Row] = {}
        for group in groups:
            own, side = group.keys[: len(labels)], group.keys[len(labels) :]
            line = lines.setdefault(
                _same(own), dict.fromkeys(table.names) | dict(zip(labels, own, strict=True))
            )
            line |= {name: make(group) for name, make in makers[_same(side)].items()}
        table.rows, table.caption = list(lines.values()), self._caption()
        table.plot = self._plot(rows, groups) if keys else None
        return table

    def _add_columns(
        self, table: Table, sides: dict[tuple[Any, ...], str]
    ) -> dict[tuple[Any, ...], dict[str, Callable[[Group], Any]]]:
        """Adds the columns for each value of `--across`, whose labels are in `sides`.

        Returns for each how to fill them.
        """
        makers: dict[tuple[Any, ...], dict[str, Callable[[Group], Any]]] = {same: {} for same in sides}

        def add(stem: str, same: tuple[Any, ...], make: Callable[[Group], Any]) -> str:
            name = f"{stem}_{sides[same]}" if sides[same] else stem
            while name in table.names:
                name += "_"
            table.names.append(name)
            makers[same][name] = make
            return name

        for at, measure in enumerate(self._measures):
            key, (stem, title) = measure.key, self._names(measure)
            label = self._data.label(key)
            prefix = f"{label}_" * (len(self._used) > 1)
            for same, side in sides.items():
                name, error = add(stem, same, partial(Group.stat, key=key, name=measure.stat)), None
                if self._has_sem:
                    error = add(prefix + "sem", same, partial(Group.stat, key=key, name="sem"))
                elif self._has_errors:
                    error = add(f"{stem}_mcse", same, partial(Group.error, key=key, name=measure.stat))
                table.columns.append(Column(name, side or title, title if side else "", error))
                for alias in (side, f"{label}_{side}") if side else (label, title):
                    table.aliases.setdefault(alias, name)
            if all(later.key != key for later in self._measures[at + 1 :]):
                is_alone = sum(each.key == key for each in self._measures) == 1
                counted = measure.name if measure.name and is_alone else label
                for kind, count in {"count": Group.count, "nan": _without_value}.items():
                    for same, side in sides.items():
                        name = add(prefix + kind, same, partial(count, key=key))
                        table.counts.append(Count(name, kind, counted, side))
        for same, side in sides.items():
            table.counts.append(Count(add("failed", same, lambda group: group.failed), "failed", "", side))
        table.aliases = {alias: name for alias, name in table.aliases.items() if alias not in table.names}
        return makers

    def _names(self, measure: Measure) -> tuple[str, str]:
        """A statistic's name in the rows, and its heading."""
        own, label = measure.name or measure.stat, self._data.label(measure.key)
        if measure in self._stats:
            return own, own
        stem = f"{label}_{own}" if len(self._used) > 1 else own
        return stem, label if self._has_sem else f"{label} {own}" if len(self._used) > 1 else own

    def _caption(self) -> list[str]:
        sentences = []
        if self._has_sem:
            sentences.append("Means, with standard errors in brackets.")
        elif self._has_errors:
            sentences.append("Monte Carlo standard errors are in brackets.")
        return [f"Paired differences from {self._versus.text}.", *sentences] if self._versus else sentences

    def _plot(self, rows: list[Row], groups: list[Group]) -> PlotData:
        """What a plot of the table shows. The key of `--across` gives the lines."""
        keys = [*self._by[:1], *self._across, *self._by[1:]]
        stats = [each.stat for each in self._stats if not each.key] + ["sem"] * self._has_sem
        ends = [stat for stat in stats[1:] if stat[0] == "q" or stat in ("min", "max")]
        spreads = [stat for stat in stats[1:] if stat in ("sem", "std")]
        bar = [ends[0], ends[-1]] if len(ends) > 1 else spreads[:1]
        if self._has_errors or (self._versus and bar != ["sem"]):
            bar = ["mcse"]
        series = []
        for each in self._measures:
            key, is_own = each.key, each in self._stats
            label = self._data.label(key)
            if is_own or (self._has_errors and len(stats) > 1):
                series.append(Series(self._names(each)[1], key, each.stat, ["mcse"]))
            elif each.stat == stats[0]:
                series.append(Series(label, key, each.stat, bar))
        labels = list(map(self._data.label, keys))
        if self._across:  # The table's groups have their keys in another order.
            groups = group_rows(rows, keys)
        return PlotData(labels, series, groups, self._versus.text if self._versus else None)


def _keys(data: Data, options: Section, flag: str) -> list[str]:
    return list(dict.fromkeys(key_of(data, each, PARAMS) for each in split_list(options, flag)))


def _same(keys: list[Any]) -> tuple[Any, ...]:
    return tuple(map(identity, keys))


def _without_value(group: Group, key: str) -> int:
    return len(group.ok) - group.count(key)
