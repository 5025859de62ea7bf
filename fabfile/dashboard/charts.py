"""The data of a run's charts, thinned to what a screen can show."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ..api.live import (
    FAILURES,
    OWN,
    PARAMS,
    RESULT,
    RESULTS_NAMES,
    LiveTable,
    Row,
    Span,
    plain,
    sort_key,
    summarise,
)
from ..reports.results.plot import wants_log

MOST_DOTS = 2000
MOST_BARS = 1500
MOST_CURVE_POINTS = 400
_MOST_SERIES = 20
_MOST_NAMES = 100
_MOST_LANES = 48
_GRID = 120, 50
_TIME_STEPS = 400
_SAMPLE = 2000
_REPEAT_KEY = re.compile(r"params\.(seed|trial|repeat|rep|replicate)")
STEP_KEYS = ("step", "global_step", "iteration", "iter", "epoch")


def _is_finite(value: Any) -> bool:
    return type(value) in (float, int, bool) and -1e300 < value < 1e300


def _sample(values: Sequence[Any]) -> Sequence[Any]:
    """Some of many values. The stride is prime, so that it does not fall in step with a grid."""
    return values if len(values) <= _SAMPLE else [values[at * 7919 % len(values)] for at in range(_SAMPLE)]


def _is_log(values: Sequence[float], ratio: float) -> bool:
    return min(values) > 0 and wants_log(_sample(values), ratio)


def choose_keys(table: LiveTable, x: str, y: str, by: str) -> dict[str, Any]:
    """Chooses a plot's keys.

    The keys that were asked for, if the run has them. Otherwise its first result, against what varies most.
    """
    own = [key for key in ("age_s", "memory_mb") if key in table.own_keys]
    numeric = [key for key, value in table.fields.items() if value is not None]
    numeric.sort(key=lambda key: key.removeprefix(RESULT) in STEP_KEYS)
    fields = [key for key in numeric if PARAMS + key.removeprefix(RESULT) not in table.params] + own
    keys = [*table.params, *fields, *(["node"] if "node" in table.own_keys else [])]
    if x not in keys:
        some = _sample(table.numbers)
        variety = {key: len(set(map(plain, table.values(key, some)))) for key in table.params}
        varying = [key for key in variety if variety[key] > 1 and not _REPEAT_KEY.fullmatch(key)]
        varying.sort(key=lambda key: (table.params[key] is None, -variety[key]))
        x = (varying or keys or [""])[0]
        by = by or next((key for key in varying[:0:-1] if variety[key] <= 10), "")
    return {
        "x": x,
        "y": y if y in fields else next(iter(fields), None),
        "by": by if by in keys else None,
        "keys": [{"key": key, "label": table.label(key)} for key in keys],
        "fields": [{"key": key, "label": table.label(key)} for key in fields],
    }


def _places(values: Iterable[Any], most: int) -> dict[Any, int]:
    """The place of each of the first `most` distinct values, in rising order."""
    return {value: at for at, value in enumerate(sorted(set(values), key=sort_key)[:most])}


def _name(value: Any) -> str:
    return "none" if value is None else str(value)


def plan_order(table: LiveTable, key: str | None) -> dict[Any, int]:
    """Numbers a parameter's values as they come in the plan, which no filter and no ending cell changes."""
    values = table.values(key, _sample(table.numbers)) if key and key in table.params else []
    return {value: at for at, value in enumerate(dict.fromkeys(map(plain, values)))}


def _grid_index(values: Sequence[float], log: bool, steps: int) -> list[int]:
    scaled = list(map(math.log, values)) if log else values
    low = min(scaled)
    scale = steps / ((max(scaled) - low) or 1)
    return [int((value - low) * scale) for value in scaled] if math.isfinite(scale) else [0] * len(values)


def quoted(key: str) -> str:
    """The name that `results` knows one of a table's keys by."""
    name = RESULTS_NAMES.get(key, key)
    return name if re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*", name) else f"`{name}`"


def result_plot(
    keys: dict[str, Any], runs: Sequence[str], rows: list[Row], stat: str, order: Mapping[Any, int]
) -> dict[str, Any]:
    """A series for each run and value of `by`. `keys` are from `choose_keys`, and `order` from `plan_order`.

    Many dots are thinned to one for each spot of a grid, which keeps outliers. The statistic counts every row.
    """
    x, y, by = (RESULTS_NAMES.get(keys[each], keys[each]) for each in ("x", "y", "by"))
    ok = [row for row in rows if row["status"] == "ok"]
    shown = [row for row in ok if _is_finite(row.get(y))]
    x_places = None
    if {type(row.get(x)) for row in shown} - {int, float, type(None)}:
        x_places = _places((plain(row.get(x)) for row in shown), _MOST_NAMES)
    else:
        shown = [row for row in shown if _is_finite(row.get(x))]
    plot = keys | {
        "stat": stat,
        "count": len(shown),
        "failed": len(rows) - len(ok),
        "missing": len(ok) - len(shown),
    }
    if not shown:
        return plot

    def place(value: Any) -> Any:
        return x_places.get(plain(value), _MOST_NAMES) if x_places else value

    xs, ys = [place(row.get(x)) for row in shown], [float(row[y]) for row in shown]
    x_log, y_log = not x_places and _is_log(xs, 30), _is_log(ys, 100)
    kept: Iterable[int] = range(len(shown))
    if len(shown) > MOST_DOTS:
        spots = zip(_grid_index(xs, x_log, _GRID[0]), _grid_index(ys, y_log, _GRID[1]), strict=True)
        kept = dict(zip(spots, kept, strict=True)).values()
    series = _Series(keys, runs, _places((plain(row.get(by)) for row in shown), _MOST_SERIES), order)
    for at in kept:
        series.of(shown[at]["run"], shown[at].get(by))["dots"].append([xs[at], ys[at], shown[at]["name"]])
    notes: list[str] = []
    if len(set(xs)) <= _MOST_NAMES:
        grouping = list(dict.fromkeys(["run", x, *([by] if by else [])]))
        *by_names, field = (quoted(key) if "." in key else OWN + key for key in (*grouping, y))
        found = summarise(rows, by=by_names, field=field, stat=stat, mcse=True)
        notes = found.notes
        for line in found.rows:
            group = dict(zip([*grouping, "#value", "#error"], line.values(), strict=False))
            if _is_finite(group["#value"]) and _is_finite(place(group[x])) and series.has(group.get(by)):
                own = series.of(group["run"], group.get(by))
                own["means"].append([place(group[x]), group["#value"]])
                own["errors"].append(group["#error"] if _is_finite(group["#error"]) else None)
    names = x_places and [*map(_name, x_places), *["others"] * (_MOST_NAMES in xs)]
    return plot | {"series": series.all(), "names": names, "x_log": x_log, "y_log": y_log, "notes": notes}


class _Series:
    """The series of a plot. A value of `by` has one colour in all runs, and each run has its own dashes."""

    def __init__(
        self, keys: dict[str, Any], runs: Sequence[str], places: dict[Any, int], order: Mapping[Any, int]
    ) -> None:
        self._by = next((each["label"] for each in keys["keys"] if each["key"] == keys["by"]), None)
        self._runs, self._places, self._order = runs, places, order
        self._series: dict[tuple[int, int], dict[str, Any]] = {}

    def has(self, value: Any) -> bool:
        """Whether the value has a series of its own. Those beyond the limit share the series `others`."""
        return plain(value) in self._places

    def of(self, run: str, value: Any) -> dict[str, Any]:
        value, dash = plain(value), self._runs.index(run)
        at = self._places.get(value, _MOST_SERIES)
        if (at, dash) not in self._series:
            group = self._by and f"{self._by} = {_name(value) if self.has(value) else 'others'}"
            look = _look(self._runs, run, group, self._order.get(value, at))
            self._series[at, dash] = look | {"dots": [], "means": [], "errors": []}
        return self._series[at, dash]

    def all(self) -> list[dict[str, Any]]:
        return [self._series[key] for key in sorted(self._series)]


def _look(runs: Sequence[str], run: str, group: str | None, place: int) -> dict[str, Any]:
    """A series' label and dashes, the `key` under which the page keeps its colour, and the colour's first choice."""
    dash = runs.index(run)
    label = " · ".join(filter(None, [run if len(runs) > 1 else "", group]))
    colour = {"key": f"{runs[0]}/{group}", "place": place} if group else {"key": run, "place": dash}
    return {"run": run, "label": label, "dash": dash} | colour


def timeline(spans: Sequence[Span]) -> dict[str, Any]:
    """The timeline's bars, in a lane for each slot, or for each node if there are many.

    In a merged bar a failure always shows.
    """
    if not spans:
        return {"bars": []}
    first, last = min(span[2] for span in spans), max(span[3] for span in spans)
    last = max(last, first + 0.01)
    slots = sorted({span[:2] for span in spans})
    nodes = sorted({node for node, _ in slots})
    if len(slots) <= _MOST_LANES:
        lanes = [f"{node} · {slot}" for node, slot in slots]
        lane_of = {slot: at for at, slot in enumerate(slots)}
    else:
        size = math.ceil(len(nodes) / _MOST_LANES)
        lanes = [node + " …" * (size > 1) for node in nodes[::size]]
        place = {node: at // size for at, node in enumerate(nodes)}
        lane_of = {slot: place[slot[0]] for slot in slots}
    bars: list[list[Any]] = []
    if len(spans) <= MOST_BARS:
        for node, slot, start, end, state, cell, attempt in sorted(
            spans, key=lambda span: span[4] in FAILURES
        ):
            bars.append([lane_of[node, slot], start, end, _color(state), cell, attempt])
    else:
        scale = _TIME_STEPS / (last - first)
        pieces = {
            (state, lane_of[node, slot], int((start - first) * scale), int((end - first) * scale))
            for node, slot, start, end, state, _, _ in spans
        }
        for state, lane, start, end in sorted(pieces, key=lambda piece: (piece[0] in FAILURES, piece)):
            if (
                bars
                and (bars[-1][0], bars[-1][3]) == (lane, _color(state))
                and bars[-1][1] <= start <= bars[-1][2]
            ):
                bars[-1][2] = max(bars[-1][2], end + 1)
            else:
                bars.append([lane, start, end + 1, _color(state), None])
        for bar in bars:
            bar[1:3] = (min(last, first + step / scale) for step in bar[1:3])
    return {"lanes": lanes, "bars": bars, "span": [first, last], "merged": len(spans) > MOST_BARS}


def _color(state: str) -> str:
    return state if state in ("ok", "halted", "running", "timeout", "stopped") else "failed"


class Printed(NamedTuple):
    """The JSON lines of one cell. `place` is its colour's first choice, which `group` shares if there is one."""

    run: str
    cell: str
    lines: Sequence[Mapping[str, Any]]
    place: int = 0
    group: str | None = None


def curves(
    printed: Sequence[Printed], runs: Sequence[str], metric: str, params: Iterable[str] = ()
) -> dict[str, Any]:
    """One metric of each cell, against a key such as `step`, or else against the line's number."""

    def repeated(step: str | None) -> list[str]:
        """The keys that have two points in some cell. A key on one line alone is a result, and makes no curve."""
        keys: dict[str, None] = {}
        for each in printed:
            lines = (line for line in each.lines if step is None or _is_finite(line.get(step)))
            found = Counter(key for line in lines for key, value in line.items() if _is_finite(value))
            keys.update((key, None) for key, count in found.items() if count > 1 and key != step)
        return list(keys)

    keys = repeated(None)
    step, metrics = next(((k, own) for k in STEP_KEYS if k in keys and (own := repeated(k))), (None, keys))
    metrics = sorted(metrics, key=STEP_KEYS.__contains__)[:_MOST_NAMES]
    metric = metric if metric in metrics else next(iter(metrics), "")
    series: list[dict[str, Any]] = []
    short = differing_parts([each.cell for each in printed], params)
    for run, cell, lines, place, group in printed:
        pairs: Iterable[tuple[Any, Any]] = (
            (line.get(step) if step else at, line.get(metric)) for at, line in enumerate(lines, 1)
        )
        points = sorted({x: y for x, y in pairs if _is_finite(x) and _is_finite(y)}.items())
        if metric and points:
            stride = math.ceil(len(points) / MOST_CURVE_POINTS)
            series.append(
                _look(runs, run, group or short[cell], place)
                | {"key": f"{runs[0]}/{group or cell}", "cell": cell}
                | {"points": [[x, float(y)] for x, y in points[::-stride][::-1]]}
            )
    values = [y for each in series for _, y in each["points"]]
    log = bool(values) and _is_log(values, 100)
    return {"metrics": metrics, "metric": metric, "step": step or "line", "series": series, "log": log}


def differing_parts(names: Sequence[str], params: Iterable[str] = ()) -> dict[str, str]:
    """Each name without the parts that all of them share, as `lr=0.1` for `train_lr=0.1_seed=3`.

    A part begins at one of the `params` with its `=`, or else at a dash, underscore or comma outside a number.
    """
    start = "[-_,](?:{})=".format("|".join(map(re.escape, params)))
    if not all(re.search(start, name) for name in names):
        start = r"(?<!\de)(?<![-_,=])[-_,]"
    parts = {name: re.sub(start, r"/\g<0>", name).split("/") for name in names}
    if len(parts) < 2:
        return {name: name for name in parts}
    shared = set.intersection(*({*enumerate(own)} for own in parts.values()))
    shared |= set.intersection(*({*enumerate(own, -len(own))} for own in parts.values()))
    short = {
        name: "".join(part for at, part in enumerate(own) if not {(at, part), (at - len(own), part)} & shared)
        for name, own in parts.items()
    }
    short = {name: re.sub("^[-_,]", "", text) or name for name, text in short.items()}
    return short if len(set(short.values())) == len(short) else {name: name for name in parts}
