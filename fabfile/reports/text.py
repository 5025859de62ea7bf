"""Tables and units as plain text. Text from users and nodes is never taken as control codes."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Columns that hold only numbers are set to the right."""
    from tabulate import tabulate

    rows = list(rows)
    numeric = [
        all(row[column] is None or type(row[column]) in (int, float) for row in rows)
        for column in range(len(headers))
    ]
    return tabulate(
        [[show_value(value) for value in row] for row in rows],
        headers=[show_value(header) for header in headers],
        disable_numparse=True,
        colalign=["right" if is_number else "left" for is_number in numeric] if rows else None,
    )


def show_value(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable(text).replace("\n", "\\n").replace("\t", " ")


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return "?"
    if seconds < 60:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02} min" if hours else f"{minutes} min {seconds:02} s"


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
