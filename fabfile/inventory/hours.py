"""A node's `hours`."""

import re

from ..config.value import Value

_CLOCK = r"\s*([01]?\d|2[0-3]|24(?!:\d?[1-9]))(?::([0-5]\d))?\s*"


def read_hours(value: Value) -> list[str]:
    """Each span as HH:MM-HH:MM."""
    spans = []
    for text in [part for each in value.texts() for part in each.split(",")] or [""]:
        if not (match := re.fullmatch(f"{_CLOCK}[-–]{_CLOCK}", text)):
            raise value.error(f'expected a span of the day such as "19:00-08:00", found {text.strip()!r}')
        start, end = (f"{int(match[at]):02}:{match[at + 1] or '00'}" for at in (1, 3))
        if start == end:
            raise value.error(f"{text.strip()} ends when it starts. Leave hours out to allow the whole day.")
        spans.append(f"{start}-{end}")
    return spans
