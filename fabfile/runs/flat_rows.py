"""Nested rows as flat columns, which of them may share a statistic, and CSV in which text stays text."""

import csv
import functools
import io
import json
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any

HOLDS = "_holds"
"""A hidden key of a row: one bit for each version of the code that would give this row, with the newest highest."""

_FORMULA_STARTS = tuple("=+-@\t\r\n＝＋－＠")
_MAY_NEED_CHANGE = re.compile(f"\0|\n *[{re.escape(''.join(_FORMULA_STARTS))}]")


def flatten(value: Any, name: str, into: dict[str, Any]) -> dict[str, Any]:
    """Adds a nested value to `into` as flat columns. Nested keys are joined with dots. Lists stay whole."""
    if isinstance(value, dict):
        for key, inner in value.items():
            flatten(inner, f"{name}.{key}" if name else key, into)
    elif value is not None or "." in name:
        while name in into:  # as from both {"a.b": 1} and {"a": {"b": 2}}
            name += "'"
        into[name] = value
    return into


def own_field(row: dict[str, Any], name: str) -> Any:
    """One of fabfleet's own fields, such as `round`. It has a hidden key if the study uses that name too."""
    return row.get(name, row.get(f"_{name}"))


def one_version(rows: Sequence[dict[str, Any]]) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Splits the ok rows of one group into those that may share a statistic, and those to leave out.

    All are used if one version of the code would give them all. Otherwise only the newest version's are.
    """
    masks = {row[HOLDS] for row in rows if HOLDS in row}
    if not masks or functools.reduce(operator.and_, masks):
        return list(rows), []
    newest = 1 << (max(masks).bit_length() - 1)
    used = [row for row in rows if row.get(HOLDS, newest) & newest]
    return used, [row for row in rows if not row.get(HOLDS, newest) & newest]


def csv_bytes(table: Iterable[list[Any]]) -> bytes:
    return _csv_lines(map(_csv_values, table))


def csv_of_columns(columns: Iterable[Sequence[Any]]) -> bytes:
    """As `csv_bytes`, for a table that is given column by column. That is quicker for a long one."""
    return _csv_lines(zip(*map(_csv_values, columns), strict=True))


def _csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue().encode(errors="backslashreplace")


def _csv_values(values: Sequence[Any]) -> Iterable[Any]:
    kinds = set(map(type, values))
    if kinds <= {int, float, type(None)}:
        return values
    if kinds == {str} and not _MAY_NEED_CHANGE.search("\n".join(["", *values])):
        return values
    if kinds == {bool}:
        return ["true" if value else "false" for value in values]
    return map(_csv_value, values)


def _csv_value(value: Any) -> Any:
    if isinstance(value, str):
        # The apostrophe makes a spreadsheet show the text, where it would run it as a formula.
        return ("'" + value if value.lstrip(" ").startswith(_FORMULA_STARTS) else value).replace("\0", "\\0")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list) else value
