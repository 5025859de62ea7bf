"""A chart as inline SVG: a dot for each repeat, and a line through each series' medians."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from ..bench.summary import is_number
from .page import text
from .text import show_value

Series = dict[str, list[tuple[Any, list[float]]]]
"""By name: each place on the x axis, with the values measured there."""

_WIDTH, _HEIGHT = 720, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 80, 700, 12, 290
_INSET = 36
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6b4c9a", "#555555")
_DASHES = ("none", "6 4", "2 3")


def chart(series: Series, x_name: str, y_name: str) -> str:
    places, is_log = _x_places([x for points in series.values() for x, _ in points])
    ticks = round_ticks([value for points in series.values() for _, values in points for value in values])

    def y_of(value: float) -> float:
        return _BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_BOTTOM - _TOP)

    shapes = _axes(places, ticks, y_of, x_name + " (log scale)" * is_log, y_name)
    legend = []
    for number, (name, points) in enumerate(series.items()):
        colour, dashes = _COLOURS[number % len(_COLOURS)], _DASHES[number // len(_COLOURS) % len(_DASHES)]
        placed = sorted((places[_key(x)], show_value(x), values) for x, values in points)
        if all(is_number(x) for x, _ in points):
            path = " ".join(f"{at:.1f},{y_of(statistics.median(values)):.1f}" for at, _, values in placed)
            shapes.append(
                f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-dasharray="{dashes}"/>'
            )
        for at, x, values in placed:
            median = statistics.median(values)
            title = text(f"{name + ', ' if name else ''}{x_name} = {x}: median {show_value(median)}")
            shapes.append(f'<g fill="{colour}" transform="translate({at:.1f})"><title>{title}</title>')
            shapes += [f'<circle cy="{y_of(value):.1f}" r="3.5" opacity=".4"/>' for value in values]
            shapes.append(f'<rect x="-9" y="{y_of(median) - 1.5:.1f}" width="18" height="3"/></g>')
        legend += [f'<span style="color:{colour}">■</span> {text(name)}'] if name else []
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-size="12" fill="#1c2430" role="img"'
    caption = " · ".join([*legend, "a dot is a repeat, a bar the median"])
    return f'<svg {frame}>{"".join(shapes)}</svg><p class="quiet">{caption}</p>'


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


def _axes(
    places: dict[str, float], ticks: list[float], y_of: Callable[[float], float], x_name: str, y_name: str
) -> list[str]:
    shapes = []
    for tick in ticks:
        shapes.append(
            f'<path d="M{_LEFT} {y_of(tick):.1f}H{_RIGHT}" stroke="{"#e6eaf0" if tick else "#9aa4b1"}"/>'
        )
        shapes.append(f'<text x="{_LEFT - 8}" y="{y_of(tick) + 4:.1f}" text-anchor="end">{tick:.4g}</text>')
    free_from = -math.inf
    for label, at in places.items():
        shown = label if len(label) <= 18 else label[:17] + "…"
        if at - 3.5 * len(shown) >= free_from:
            shapes.append(f'<text x="{at:.1f}" y="{_BOTTOM + 18}" text-anchor="middle">{text(shown)}</text>')
            free_from = at + 3.5 * len(shown) + 4
    middle = 'text-anchor="middle" font-weight="600"'
    shapes.append(f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 8}" {middle}>{text(x_name)}</text>')
    shapes.append(f'<text transform="translate(14 {_BOTTOM / 2}) rotate(-90)" {middle}>{text(y_name)}</text>')
    return shapes
