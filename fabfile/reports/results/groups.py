"""Statistics of a field within groups of rows."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...config.value import Value
from ...errors import suggest
from .data import Row, is_amount, is_missing, sort_key

DEFAULT_STATS = ("mean", "sem")
_QUANTILE = re.compile(r"q(100|\d{1,2}(?:\.\d+)?)")


def _sum(values: Sequence[float]) -> float:
    # fsum is exact, but refuses what overflows.
    return math.fsum(values) if math.isfinite(sum(map(abs, values))) else sum(values)


def _std(values: Sequence[float]) -> float | None:
    if len(values) < 2:
        return None
    return statistics.stdev(values) if math.isfinite(sum(map(abs, values))) else math.nan


def _quantile(values: Sequence[float], share: float) -> float:
    """Linear between the two nearest values, as in NumPy, pandas and R."""
    below, part = divmod(share * (len(values) - 1), 1)
    low = values[int(below)]
    return low if not part or low == (high := values[int(below) + 1]) else low * (1 - part) + high * part


_STATS: dict[str, Callable[[Sequence[float]], float | None]] = {
    "mean": lambda values: _sum(values) / len(values),
    "sem": lambda values: None if (std := _std(values)) is None else std / math.sqrt(len(values)),
    "std": _std,
    "median": lambda values: _quantile(values, 0.5),
    "min": min,
    "max": max,
    "sum": _sum,
}


def read_stat(given: Value) -> str:
    name = given.text().strip().lower()
    if name not in _STATS and not _QUANTILE.fullmatch(name):
        raise given.error(f"'{given.text()}' is not known. {suggest(name, [*_STATS, 'q25', 'q97.5'])}")
    return name


@dataclass
class Group:
    keys: list[Any]
    failed: int = 0
    ok: list[Row] = field(default_factory=list)
    _values: dict[str, list[float]] = field(default_factory=dict)

    def values(self, key: str) -> list[float]:
        """The numbers that the good rows have there, in rising order."""
        if key not in self._values:
            found = (row.get(key) for row in self.ok)
            self._values[key] = sorted(float(v or 0) for v in found if is_amount(v) and not is_missing(v))
        return self._values[key]

    def stat(self, key: str, name: str) -> float | None:
        if not (values := self.values(key)):
            return None
        return _STATS[name](values) if name in _STATS else _quantile(values, float(name[1:]) / 100)


def group_rows(rows: Iterable[Row], by: Sequence[str]) -> list[Group]:
    """Numbers come in rising order, and other values in the order of the sweep."""
    groups: dict[tuple[Any, ...], Group] = {}
    for row in rows:
        keys = [row.get(key) for key in by]
        identity = tuple(map(_identity, keys))
        group = groups.get(identity) or groups.setdefault(identity, Group(keys))
        if row["status"] == "ok":
            group.ok.append(row)
        else:
            group.failed += 1
    first_seen = [
        {each: at for at, each in enumerate(dict.fromkeys(column))} for column in zip(*groups, strict=True)
    ]

    def order(group: Group) -> list[tuple[int, Any]]:
        ranks = (sort_key(key) for key in group.keys)
        return [
            (1, seen[_identity(key)]) if rank[0] == 1 else rank
            for key, rank, seen in zip(group.keys, ranks, first_seen, strict=True)
        ]

    return sorted(groups.values(), key=order)


def _identity(value: Any) -> Any:
    """1 and 1.0 are one group, while true, "1" and [1] are each another."""
    return (
        value
        if type(value) in (str, int) or (type(value) is float and value == value)
        else (json.dumps(value),)
    )
