"""Nested rows as flat columns, and as CSV in which text stays text."""

import csv
import functools
import io
import json
from collections.abc import Callable, Iterable
from typing import Any

_FORMULA_STARTS = tuple("=+-@\t\r\n＝＋－＠")


def flatten(value: Any, name: str, into: dict[str, Any]) -> dict[str, Any]:
    """Nested keys are joined with dots. Lists stay whole."""
    if isinstance(value, dict):
        for key, inner in value.items():
            flatten(inner, f"{name}.{key}" if name else key, into)
    elif value is not None or "." in name:
        while name in into:  # as from both {"a.b": 1} and {"a": {"b": 2}}
            name += "'"
        into[name] = value
    return into


def csv_bytes(table: Iterable[list[Any]]) -> bytes:
    text = io.StringIO()
    known = functools.lru_cache(maxsize=64)(_csv_value)  # most columns repeat a few values
    convert: dict[type, Callable[[Any], Any]] = {str: known, bool: known, list: _csv_value}
    csv.writer(text).writerows(
        [convert[type(value)](value) if type(value) in convert else value for value in row] for row in table
    )
    return text.getvalue().encode(errors="backslashreplace")


def _csv_value(value: Any) -> Any:
    if isinstance(value, str):
        # The apostrophe makes a spreadsheet show the text, where it would run it as a formula.
        return ("'" + value if value.lstrip(" ").startswith(_FORMULA_STARTS) else value).replace("\0", "\\0")
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list) else value
