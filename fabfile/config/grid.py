"""One key of a `grid`, as sweeps and benchmarks write it."""

from collections.abc import Sequence
from typing import Any

from .value import Value


def read_axis(value: Value) -> Sequence[Any]:
    """Its values, from a list, from `{range: …}`, or from one value alone."""
    points: Sequence[Any]
    if isinstance(value.data, dict):
        bounds = value.section(["range"]).required("range")
        numbers = [item.integer(-(2**62), 2**62) for item in bounds.items()]
        if not 1 <= len(numbers) <= 3 or numbers[2:] == [0]:
            raise bounds.error("expected a count, [start, stop] or [start, stop, step]")
        points = range(*numbers)
    else:
        listed = value if isinstance(value.data, list) else Value([value], value.source)
        points = listed.plain()
    if not points:
        raise value.error("has no values, so there would be nothing to run")
    return points
