"""A sweep as one HTML page: a timeline of cells on slots, the use of each node, failures and results."""

import time
from collections import defaultdict
from dataclasses import asdict
from typing import NamedTuple

from ..sweep.results import last_lines, rows
from ..sweep.store import Store
from .page import html_table, page, text
from .sweep_summary import failed_cells, failure_headline, results_table
from .tables import tally
from .text import duration, plural

_MOST_ROWS = 2000
_MOST_COLUMNS = 30
_MOST_FAILURES = 50
_MOST_BARS = 5000
_LEFT, _WIDTH, _LANE = 130, 950, 16
_COLOURS = {
    "ok": "#3b7dd8",
    "failed": "#d43d3d",
    "timeout": "#e8912d",
    "lost": "#8b5fbf",
    "stopped": "#9aa4b1",
}


class _Bar(NamedTuple):
    start: float
    end: float
    status: str
    slots: int
    label: str


_Lanes = dict[str, list[list[_Bar]]]
"""By node, the bars on each of its slots."""


def sweep_page(store: Store) -> str:
    lanes = _lanes(store)
    sections = [
        f"<p>{text(tally({'run': store.run.name, **asdict(store.counts())}))}</p>",
        _provenance(store),
    ]
    if lanes:
        sections += ["<h2>Timeline</h2>", _timeline(lanes), "<h2>Nodes</h2>", _node_use(store, lanes)]
    return page(f"Sweep {store.run.name}", [*sections, *_failures(store), *_results(store)])


def _provenance(store: Store) -> str:
    code = store.header.get("code", {})
    facts = [
        time.strftime("%Y-%m-%d %H:%M", time.localtime(store.run.info["created"])),
        ", ".join(store.run.info["configs"]),
        f"commit {code['commit'][:10]}{' with edits' * bool(code['dirty'])}" if code.get("commit") else "",
        f"code fingerprint {code['fingerprint']}" if code.get("fingerprint") else "",
    ]
    return f'<p class="quiet">{text(" · ".join(filter(None, facts)))}</p>'


def _lanes(store: Store) -> _Lanes:
    """Each attempt takes the first lanes that are free, which works alike for every engine."""
    bars: dict[str, list[_Bar]] = defaultdict(list)
    for record in store.records.all_attempts():
        start, name = record["started"], store.cells[record["cell"]].name
        bars[record["node"]].append(
            _Bar(start, start + record.get("wall_s", 0), record["status"], record["slots"], name)
        )
    lanes: _Lanes = {}
    for node in sorted(bars):
        own = lanes[node] = []
        for bar in sorted(bars[node]):
            free = [lane for lane in own if lane[-1].end <= bar.start + 0.002][: bar.slots]
            own += [[bar] for _ in range(bar.slots - len(free))]
            for lane in free:
                lane.append(bar)
    return lanes


def _span(lanes: _Lanes) -> tuple[float, float]:
    every = [lane for own in lanes.values() for lane in own]
    first = min(lane[0].start for lane in every)
    return first, max(1e-3, max(lane[-1].end for lane in every) - first)


def _merged(lane: list[_Bar], gap: float) -> list[_Bar]:
    """Joins neighbours that are too small to tell apart."""
    merged = [lane[0]]
    for bar in lane[1:]:
        last = merged[-1]
        if bar.status == last.status and bar.start - last.end < gap and bar.end - bar.start < 4 * gap:
            merged[-1] = last._replace(end=bar.end, label="many cells")
        else:
            merged.append(bar)
    return merged


def _timeline(lanes: _Lanes) -> str:
    first, span = _span(lanes)
    crowded = sum(len(lane) for own in lanes.values() for lane in own) > _MOST_BARS
    shapes, y = [], 4
    for node, own in lanes.items():
        shapes.append(f'<text x="0" y="{y + 12}">{text(node[:18])}</text>')
        shapes.append(
            f'<rect x="{_LEFT}" y="{y}" width="{_WIDTH}" height="{len(own) * _LANE}" fill="#f1f4f8"/>'
        )
        for lane in own:
            for bar in _merged(lane, span / _WIDTH) if crowded else lane:
                x, width = _LEFT + (bar.start - first) / span * _WIDTH, (bar.end - bar.start) / span * _WIDTH
                title = text(f"{bar.label}: {bar.status}, {duration(bar.end - bar.start)}")
                shapes.append(
                    f'<rect x="{x:.1f}" y="{y + 1}" width="{max(0.6, width - 1):.1f}" height="{_LANE - 2}" '
                    f'fill="{_COLOURS[bar.status]}"><title>{title}</title></rect>'
                )
            y += _LANE
        y += 6
    for step, anchor in enumerate(["start", "middle", "middle", "middle", "end"]):
        label = duration(span * step / 4)
        shapes.append(
            f'<text x="{_LEFT + _WIDTH * step / 4}" y="{y + 12}" text-anchor="{anchor}">{label}</text>'
        )
    seen = {bar.status for own in lanes.values() for lane in own for bar in lane}
    legend = " ".join(
        f'<span style="color:{c}">■</span> {status}' for status, c in _COLOURS.items() if status in seen
    )
    frame = f'viewBox="0 0 {_LEFT + _WIDTH + 2} {y + 18}" font-size="12" fill="#1c2430" role="img"'
    return f'<svg {frame}>{"".join(shapes)}</svg><p class="quiet">{legend} · a row is a slot</p>'


def _node_use(store: Store, lanes: _Lanes) -> str:
    _, span = _span(lanes)
    body = []
    for node, own in lanes.items():
        slots = max(len(own), store.run.info["nodes"].get(node, {}).get("slots") or 0)
        busy = sum(bar.end - bar.start for lane in own for bar in lane)
        statuses = [verdict.status for verdict in store.records.verdicts.values() if verdict.node == node]
        ok = statuses.count("ok")
        body.append([node, slots, ok, len(statuses) - ok, duration(busy), round(100 * busy / span / slots)])
    return html_table(["node", "slots", "ok", "failed", "slot time", "busy %"], body)


def _failures(store: Store) -> list[str]:
    failed = failed_cells(store)
    sections = ["<h2>Failures</h2>"] if failed else []
    for number, row in zip(failed, rows(store, failed[:_MOST_FAILURES]), strict=False):
        lines = "\n".join(last_lines(store, number, 12)) or "(no output)"
        sections.append(f"<div>{text(failure_headline(row))}</div><pre>{text(lines)}</pre>")
    return [*sections, *_remainder(len(failed) - _MOST_FAILURES, "more failure")]


def _results(store: Store) -> list[str]:
    headers, body = results_table(store, _MOST_ROWS, _MOST_COLUMNS)
    more = _remainder(len(store.records.verdicts) - len(body), "more row")
    return ["<h2>Results</h2>", html_table(headers, body), *more]


def _remainder(count: int, noun: str) -> list[str]:
    return [f'<p class="quiet">And {plural(count, noun)}: see results.csv.</p>'] if count > 0 else []
