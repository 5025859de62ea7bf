"""The table of a benchmark's designs, for the terminal and for its report."""

from typing import Any

from ..bench.summary import DesignRows


def summary_table(groups: list[DesignRows], field: str) -> tuple[list[str], list[list[Any]]]:
    headers = ["design", "label", "K", "nodes", "repeats", f"median {field}", "min", "max", "spread"]
    return headers, [_row(group, group.statistics(field)) for group in groups]


def _row(group: DesignRows, figures: dict[str, Any]) -> list[Any]:
    nodes = len(group.assignment) if isinstance(group.assignment, list) else None
    return [group.index, group.label, group.design.get("K"), nodes, *figures.values()]
