"""A figure of grouped results: the first key on x, a line for each value of the second, and panels for the third."""

from __future__ import annotations

import contextlib
import io
import itertools
import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...common.files import replace_file
from ...errors import InputError, require_extra
from ..text import plural, show_value
from .data import is_amount, is_missing
from .groups import Group

# Okabe and Ito's colours, with markers and dashes too, so that lines differ in greyscale.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
_MARKERS, _DASHES = "osD^vPX<>", ("-", "--", "-.", ":")
_STYLE = {
    "font.size": 9,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "ps.fonttype": 42,
    "svg.hashsalt": "fabfleet",
    "savefig.dpi": 300,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_LINES, _MOST_PANELS, _PANELS_IN_A_ROW, _MOST_TICKS = 28, 36, 3, 8
_LOG_X_FROM, _LOG_Y_FROM = 16, 30
_drawing = threading.Lock()
"""Matplotlib's style is global."""


@dataclass(frozen=True)
class PlotData:
    by: list[str]
    fields: dict[str, str]
    """Labels by key."""
    stats: list[str]
    groups: list[Group]

    @property
    def bar(self) -> list[str]:
        """The statistics of the error bars: one to add and subtract, two for their ends, or none."""
        ends = [stat for stat in self.stats[1:] if stat[0] == "q" or stat in ("min", "max")]
        spreads = [stat for stat in self.stats[1:] if stat in ("sem", "std")]
        return [ends[0], ends[-1]] if len(ends) > 1 else spreads[:1]

    def values(self, position: int) -> list[str]:
        """The different values of one key, as labels. A key that was not given has one, which is empty."""
        return list(dict.fromkeys(_label(group, position) for group in self.groups))


def _label(group: Group, position: int) -> str:
    if position >= len(group.keys):
        return ""
    value = group.keys[position]
    return f"{value:.10g}" if type(value) is float else "(none)" if value in (None, "") else show_value(value)


def _literal(text: str) -> str:
    return text.replace("$", r"\$")


def wants_log(values: Iterable[float], ratio: float) -> bool:
    """Positive values that span a wide range, and that lie more evenly on a log scale."""
    ordered = sorted(set(values))
    if len(ordered) < 2 or ordered[0] <= 0 or ordered[-1] < ratio * ordered[0]:
        return False
    middle = ordered[(len(ordered) - 1) // 2]
    return middle - ordered[0] < (ordered[-1] - ordered[0]) / 4


def save_plot(data: PlotData, path: Path) -> Path:
    kind = path.suffix[1:].lower()
    if kind not in ("pdf", "svg", "png", "eps"):
        raise InputError(f"--plot: {path.name} must end in .pdf, .svg, .png or .eps")
    if not path.parent.is_dir():
        raise InputError(f"--plot: there is no folder {path.parent}")
    replace_file(str(path), [plot_bytes(data, kind)])
    return path


def plot_bytes(data: PlotData, kind: str) -> bytes:
    file = io.BytesIO()
    with _styled():
        draw(data).savefig(file, format=kind)
    return file.getvalue()


@contextlib.contextmanager
def _styled() -> Iterator[None]:
    with _drawing, require_extra("matplotlib", "plot").rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def draw(data: PlotData) -> Any:
    """Returns Matplotlib's figure."""
    from matplotlib.figure import Figure

    lines, panels = data.values(1), list(itertools.product(data.fields, data.values(2)))
    if len(data.by) > 3:
        raise InputError("--plot shows at most three keys of --by. Narrow the others with --where.")
    if not panels or len(lines) > _MOST_LINES or len(panels) > _MOST_PANELS:
        limits = f"1 to {_MOST_LINES} lines and {_MOST_PANELS} panels"
        raise InputError(
            f"--plot can show {limits}, and this makes {len(lines)} and {len(panels)}. Change --by or --where."
        )
    width = min(_PANELS_IN_A_ROW, len(data.values(2)) if len(data.by) > 2 else len(panels))
    height = math.ceil(len(panels) / width)
    figure = Figure(figsize=(1 + 3 * width if width < 3 else 8.5, 0.5 + 2.4 * height), layout="constrained")
    first_of: dict[str, Any] = {}
    handles: dict[str, Any] = {}
    for number, (key, panel) in enumerate(panels):
        axes = figure.add_subplot(height, width, number + 1, sharey=first_of.get(key))
        if first_of.setdefault(key, axes) is axes or number % width == 0:
            axes.set_ylabel(_literal(data.fields[key]))
        if panel:
            axes.set_title(_literal(f"{data.by[2]} = {panel}"), fontsize=9)
        handles |= _draw_panel(axes, data, key, [group for group in data.groups if _label(group, 2) == panel])
    if len(data.by) > 1:
        shown = [line for line in lines if line in handles]
        title = _literal(data.by[1])
        figure.legend(
            [handles[line] for line in shown],
            list(map(_literal, shown)),
            title=title,
            loc="outside right upper",
            frameon=False,
        )
    figure.supxlabel(caption(data), fontsize=7, color="#444444")
    return figure


def caption(data: PlotData) -> str:
    centre, bar = data.stats[0], data.bar
    text = centre + (
        "" if not bar else f" ± {bar[0]}" if len(bar) == 1 else f", with bars from {bar[0]} to {bar[1]}"
    )
    failed = sum(group.failed for group in data.groups)
    missing = sum(len(group.ok) - len(group.values(key)) for group in data.groups for key in data.fields)
    hidden = sum(
        not _is_finite(g.stat(key, centre)) for g in data.groups for key in data.fields if g.values(key)
    )
    counts = {"failed row": failed, "missing value": missing, "infinite point": hidden}
    left_out = ", ".join(plural(count, noun) for noun, count in counts.items() if count)
    return f"{text}; left out: {left_out}" if left_out else text


def _is_finite(value: Any) -> bool:
    return is_amount(value) and not is_missing(value) and math.isfinite(value)


def _draw_panel(axes: Any, data: PlotData, key: str, groups: list[Group]) -> dict[str, Any]:
    lines = data.values(1)
    places, is_numeric = _set_x_axis(axes, data)
    handles = {}
    for number, line in enumerate(lines):
        own = [g for g in groups if _label(g, 1) == line and _is_finite(g.stat(key, data.stats[0]))]
        # Points of one category stand side by side, so that their bars can be told apart.
        shift = 0 if is_numeric else (number - (len(lines) - 1) / 2) * min(0.15, 0.7 / len(lines))
        if own:
            handles[line] = axes.errorbar(
                [places[_label(group, 0)] + shift for group in own],
                [group.stat(key, data.stats[0]) for group in own],
                list(zip(*(_error_bar(data, group, key) for group in own), strict=True))
                if data.bar
                else None,
                color=_COLOURS[number % len(_COLOURS)],
                marker=_MARKERS[number % len(_MARKERS)] if len(own) <= 40 else None,
                linestyle=_DASHES[number % len(_DASHES)] if is_numeric else "none",
                markersize=4,
                linewidth=1.2,
                capsize=2,
            )
    centres = (group.stat(key, data.stats[0]) for group in data.groups)
    if wants_log([each or 0 for each in centres if _is_finite(each)], _LOG_Y_FROM):
        axes.set_yscale("log")
    axes.grid(axis="y", color="#e4e4e4", linewidth=0.6)
    return handles


def _error_bar(data: PlotData, group: Group, key: str) -> Sequence[float]:
    """How far it reaches down and up. NaN draws none."""
    centre, *ends = (
        math.nan if (found := group.stat(key, stat)) is None else found for stat in [data.stats[0], *data.bar]
    )
    reach = ends * 2 if len(ends) == 1 else [centre - min(ends), max(ends) - centre]
    return [max(0, each) if math.isfinite(each) else math.nan for each in reach]


def _set_x_axis(axes: Any, data: PlotData) -> tuple[dict[str, float], bool]:
    """Where each value of the first key stands, and whether they are all numbers."""
    values = {_label(group, 0): group.keys[0] for group in data.groups}
    is_numeric = all(_is_finite(value) and type(value) is not bool for value in values.values())
    places: dict[str, float] = values if is_numeric else {label: at for at, label in enumerate(values)}
    is_log = is_numeric and wants_log(values.values(), _LOG_X_FROM)
    axes.set_xlabel(_literal(data.by[0]))
    if is_log:
        axes.set_xscale("log")
    if not is_numeric:
        axes.set_xlim(-0.5, len(places) - 0.5)
    scaled = [math.log(at) if is_log else at for at in places.values()]
    gaps = [after - before for before, after in itertools.pairwise(scaled)]
    longest = max(map(len, places))
    fits = min(gaps, default=1) >= sum(gaps) * (longest + 1) / 36
    if not is_numeric or (len(places) <= _MOST_TICKS and fits):
        slant = {} if fits else {"rotation": 35, "ha": "right"}
        axes.set_xticks(list(places.values()), list(map(_literal, places)), **slant)
        axes.set_xticks([], minor=True)
    return places, is_numeric
