"""Where the marks of a chart go: a dot for each repeat, and a line through each series' medians."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..bench.summary import is_number
from .text import show_value

Series = dict[str, list[tuple[Any, list[float]]]]
"""By name: each place on the x axis, with the values measured there."""

_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 700, 12, 290
_INSET = 36


class Point(NamedTuple):
    x: float
    label: str
    ys: list[float]
    median: float
    median_y: float


class Line(NamedTuple):
    name: str
    points: list[Point]
    is_joined: bool


class Chart(NamedTuple):
    x_name: str
    y_name: str
    is_log: bool
    x_ticks: list[tuple[str, float]]
    y_ticks: list[tuple[float, float]]
    lines: list[Line]


def chart(series: Series, x_name: str, y_name: str) -> Chart:
    places, is_log = _x_places([x for points in series.values() for x, _ in points])
    ticks = round_ticks([value for points in series.values() for _, values in points for value in values])

    def y_of(value: float) -> float:
        return _BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_BOTTOM - _TOP)

    def point(x: Any, values: list[float]) -> Point:
        median = statistics.median(values)
        return Point(places[_key(x)], show_value(x), list(map(y_of, values)), median, y_of(median))

    lines = [
        Line(name, sorted(point(*each) for each in points), all(is_number(x) for x, _ in points))
        for name, points in series.items()
    ]
    return Chart(
        x_name, y_name, is_log, _labels_that_fit(places), [(tick, y_of(tick)) for tick in ticks], lines
    )


def _key(x: Any) -> str:
    return f"{x:.12g}" if is_number(x) else "(none)" if x in (None, "") else show_value(x)


def _x_places(xs: Sequence[Any]) -> tuple[dict[str, float], bool]:
    """Numbers stand by their size, on a log scale if they span a wide range. Anything else stands in a row."""
    is_log = all(map(is_number, xs)) and min(xs) > 0 and max(xs) >= 16 * min(xs)
    if all(map(is_number, xs)):
        scaled = {_key(x): math.log(x) if is_log else x for x in sorted(xs)}
    else:
        scaled = {key: at for at, key in enumerate(dict.fromkeys(map(_key, xs)))}
    low, high = min(scaled.values()), max(scaled.values())
    left, width = _LEFT + _INSET, _RIGHT - _LEFT - 2 * _INSET
    return {
        k: left + width * ((v - low) / (high - low) if high > low else 0.5) for k, v in scaled.items()
    }, is_log


def round_ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that enclose the values and zero, so that a small difference looks small."""
    low, high = min(0, *values), max(0, *values)
    span = high - low if high - low > 1e-300 else 1
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if span / (unit * factor) <= 6)
    first = math.floor(low / step)
    return [step * at for at in range(first, max(first + 1, math.ceil(high / step)) + 1)]


def _labels_that_fit(places: dict[str, float]) -> list[tuple[str, float]]:
    labels, free_from = [], -math.inf
    for label, at in places.items():
        shown = label if len(label) <= 18 else label[:17] + "…"
        if at - 3.5 * len(shown) >= free_from:
            labels.append((shown, at))
            free_from = at + 3.5 * len(shown) + 4
    return labels
