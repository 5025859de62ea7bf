"""Puts rows into groups, and pairs them with the rows that `--versus` names."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...config.value import Value
from ...errors import InputError, suggest
from ..text import plural, show_value
from .data import PARAMS, Data, Row, is_amount, sort_key
from .fields import key_of, name_and_rest
from .statistics import Numbers, error_of, value_of

PARTNER = "_partner"
"""The key under which a paired row has its reference row, or None if it has none."""


@dataclass
class Group:
    keys: list[Any]
    failed: int = 0
    ok: list[Row] = field(default_factory=list)
    _numbers: dict[str, tuple[Numbers, Numbers | None]] = field(default_factory=dict)

    def numbers(self, key: str) -> tuple[Numbers, Numbers | None]:
        """What the good rows have there, and if they are paired, what their partners have. Pairs stay whole."""
        if key not in self._numbers:
            rows = [row for row in self.ok if _is_number(row.get(key))]
            if rows and PARTNER in rows[0]:
                rows = [row for row in rows if row[PARTNER] and _is_number(row[PARTNER].get(key))]
                self._numbers[key] = _column(rows, key), _column([row[PARTNER] for row in rows], key)
            else:
                self._numbers[key] = _column(rows, key), None
        return self._numbers[key]

    def count(self, key: str) -> int:
        return len(self.numbers(key)[0])

    def stat(self, key: str, name: str) -> float | None:
        return value_of(name, *self.numbers(key))

    def error(self, key: str, name: str) -> float | None:
        return error_of(name, *self.numbers(key))


def _is_number(value: Any) -> bool:
    return value == value if type(value) is float else is_amount(value)


def _column(rows: list[Row], key: str) -> Numbers:
    return [float(value) if type(value := row[key]) is int else value for row in rows]


def group_rows(rows: Sequence[Row], by: Sequence[str]) -> list[Group]:
    """Groups rows by their values of `by`. Numbers come in rising order, and other values in the order of the sweep."""
    groups: dict[tuple[Any, ...], Group] = {}
    columns = [[identity(row.get(key)) for row in rows] for key in by]
    for row, same in zip(rows, zip(*columns, strict=True) if by else [()] * len(rows), strict=True):
        group = groups.get(same) or groups.setdefault(same, Group([row.get(key) for key in by]))
        if row["status"] == "ok":
            group.ok.append(row)
        elif row["status"] != "halted":
            group.failed += 1
    first_seen = [
        {each: at for at, each in enumerate(dict.fromkeys(column))} for column in zip(*groups, strict=True)
    ]

    def order(group: Group) -> list[tuple[int, Any]]:
        ranks = (sort_key(key) for key in group.keys)
        return [
            (1, seen[identity(key)]) if rank[0] == 1 else rank
            for key, rank, seen in zip(group.keys, ranks, first_seen, strict=True)
        ]

    return sorted(groups.values(), key=order)


def identity(value: Any) -> Any:
    """A key for grouping by value. 1 and 1.0 are one group, while true, "1" and [1] are each another."""
    is_plain = type(value) in (str, int) or (type(value) is float and value == value)
    return value if is_plain else (json.dumps(value),)


def label_of(value: Any) -> str:
    """A group's key as text. It has enough digits to tell close values apart."""
    return f"{value:.10g}" if type(value) is float else "(none)" if value in (None, "") else show_value(value)


def identities(rows: Iterable[Row], keys: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    """For each row its values of `keys`, and then how many earlier rows have the same."""
    seen: Counter[tuple[Any, ...]] = Counter()
    for row in rows:
        same = tuple(identity(row.get(key)) for key in keys)
        yield *same, seen[same]
        seen[same] += 1


class Versus:
    """The reference that `--versus method=ols` names."""

    def __init__(self, data: Data, items: list[Value]) -> None:
        self._data = data
        self.values: dict[str, Any] = dict(map(self._read, items))
        self.text = ", ".join(f"{data.label(key)} = {label_of(each)}" for key, each in self.values.items())

    def _read(self, given: Value) -> tuple[str, Any]:
        name, text = name_and_rest(given.text().replace("==", "=", 1))
        if name is None:
            raise given.error(f"expected a name and its value, as in method=ols, but got '{text}'")
        key = key_of(self._data, Value(name, given.source), PARAMS)
        known = {label_of(row[key]): row[key] for row in self._data.rows if key in row}
        spellings = [text, text.strip("'\""), text.lower()]
        try:
            spellings.append(label_of(float(text)))
        except ValueError:
            spellings.append("(none)" if text.lower() in ("null", "none") else text)
        for spelling in spellings:
            if spelling in known:
                return key, known[spelling]
        raise given.error(f"no row has {name} = {text}. {suggest(text, known)}")

    def is_reference(self, row: Row) -> bool:
        return all(identity(row.get(key)) == identity(value) for key, value in self.values.items())

    def pair(self, rows: list[Row], notes: list[str]) -> list[Row]:
        """The other rows, each with the reference row that has its parameters and, where seeds are shared, its seed."""
        references = [row for row in rows if self.is_reference(row)]
        others = [row for row in rows if not self.is_reference(row)]
        if not references or not others:
            which = "no" if others else "every"
            raise InputError(f"--versus has nothing to compare, since {which} chosen row has {self.text}")
        keys = [key for key in ("run", "config", *self._data.params) if self._pairs(key, references, others)]
        seeds = {row.get("seed") for row in references} - {None}
        shares_seeds = 2 * sum(row.get("seed") in seeds for row in others) > min(len(seeds), len(others))
        keys += ["seed"] * shares_seeds
        partners = dict(zip(identities(references, keys), references, strict=True))
        rest = [key for key in ("run", *self._data.params) if key not in keys]
        paired = []
        for row, (*same, earlier) in zip(others, identities(others, [*keys, *rest]), strict=True):
            partner = partners.get((*same[: len(keys)], earlier))
            paired.append(row | {PARTNER: partner if partner and partner["status"] == "ok" else None})
        if alone := sum(row["status"] == "ok" and not row[PARTNER] for row in paired):
            shared = ", ".join(map(self._data.label, keys)) or "place in the sweep"
            notes.append(
                f"--versus left out {plural(alone, 'row')} that no ok row of {self.text} matches in {shared}."
            )
        if seeds and not shares_seeds and "seed" not in self.values:
            notes.append(
                "The rows of a pair have different seeds. With seed_by in the sweep file they would see the same "
                "data, and the errors would be smaller."
            )
        return paired

    def _pairs(self, key: str, references: list[Row], others: list[Row]) -> bool:
        """Whether partners must agree in this key.

        They need not in one that belongs to one side, such as a method's penalty.
        """
        if key in self.values:
            return False
        own = {identity(row[key]) for row in references if key in row}
        if key == "config":  # each method may have a sweep file of its own
            return len(own) > 1 and any(row.get(key) in own for row in others)
        return len(own) > 1 or any(key in row and identity(row[key]) in own for row in others)
