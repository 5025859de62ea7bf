"""The numbers in rows, by field and by design."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from .rows import OURS, Row, design_of, identity_of

WALL = "launch_wall_s"
_BOOKKEEPING = ("design_index", "repeat", "assignment", "label", "seed", "design", OURS)


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each plain value within, under a name such as `timing.rounds.0`."""
    if not isinstance(value, dict | list):
        yield path, value
        return
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(inner, f"{path}.{key}" if path else str(key))


def is_number(value: Any) -> bool:
    """NaN and the infinities are left out, since they have no place on an axis."""
    return type(value) in (int, float) and abs(value) < 1e300


def numbers_of(row: Row) -> dict[str, float]:
    measured = {key: value for key, value in row.items() if key not in _BOOKKEEPING}
    return {name: value for name, value in leaves(measured) if is_number(value)}


def field_name(typed: str) -> str:
    return typed.strip().replace("[", ".").replace("]", "")


@dataclass
class DesignRows:
    """The good repeats of one design."""

    index: int
    label: str
    design: dict[str, Any]
    assignment: Any
    numbers: list[dict[str, float]]

    def values(self, field: str) -> list[float]:
        return [numbers[field] for numbers in self.numbers if field in numbers]

    def statistics(self, field: str) -> dict[str, Any]:
        values = self.values(field)
        if not values:
            return {"repeats": 0} | dict.fromkeys(["median", "min", "max", "spread"])
        median, low, high = statistics.median(values), min(values), max(values)
        return {"repeats": len(values), "median": median, "min": low, "max": high, "spread": high - low}

    def as_json(self, field: str) -> dict[str, Any]:
        which = {"design_index": self.index, "label": self.label, "K": self.design.get("K")}
        return which | {"design": self.design, "assignment": self.assignment} | self.statistics(field)


def by_design(rows: Iterable[Row]) -> list[DesignRows]:
    """A design that was edited between two runs into the same file counts as two."""
    groups: dict[str, DesignRows] = {}
    for row in rows:
        new = DesignRows(
            row["design_index"], str(row.get("label") or ""), design_of(row), row.get("assignment"), []
        )
        groups.setdefault(identity_of(row), new).numbers.append(numbers_of(row))
    return sorted(groups.values(), key=lambda group: group.index)
