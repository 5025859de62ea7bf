"""A benchmark as one HTML page: a numeric field against a key of the designs, a table, and the failures."""

import json
import os
from collections.abc import Iterator
from typing import Any

from ..bench import rows
from ..bench.summary import WALL, DesignRows, by_design, field_name, leaves
from ..config.value import Value
from ..errors import suggest
from ..runs.folder import RunFolder
from .bench import summary_table
from .bench_chart import Series, chart
from .page import html_table, page, text
from .text import plural

_MOST_CHARTS = 6
_MOST_FIELDS_NAMED = 60
_MOST_FAILURES = 50
_PLACEMENT_KEYS = ("label", "nodes", "workers_per_node")


def bench_page(run: RunFolder, field: Value | None, by: Value | None) -> str:
    """Without a `field`, the first few that the results have."""
    out = rows.out_of(run)
    good, failed = rows.read_rows(out), rows.read_rows(rows.failed_path(out))
    groups = by_design(good)
    made_good = {(rows.identity_of(row), row["repeat"]) for row in good}
    failed = [row for row in failed if (rows.identity_of(row), row["repeat"]) not in made_good]
    counts = f"{plural(len(good), 'good repeat')} of {plural(len(groups), 'design')}, {len(failed)} failed"
    sections = [f'<p class="quiet">{text(f"{counts} · {os.path.relpath(out, run.path.parent.parent)}")}</p>']
    if groups:
        sections += _figures(groups, field, by)
    return page(f"Benchmark {run.name}", [*sections, *_failures(failed)])


def _figures(groups: list[DesignRows], field: Value | None, by: Value | None) -> Iterator[str]:
    found = dict.fromkeys(name for group in groups for numbers in group.numbers for name in numbers)
    fields = sorted(found, key=lambda name: name != WALL)
    keys = [_keys_of(group) for group in groups]
    key = _pick(by, [name for own in keys for name in own], "no design has the key") if by else "K"
    chosen = [_pick(field, fields, "no result has the number")] if field else fields[:_MOST_CHARTS]
    names = series_names(groups, key)
    for name in chosen:
        series: Series = {}
        for group, own, series_name in zip(groups, keys, names, strict=True):
            if group.values(name):
                series.setdefault(series_name, []).append((own.get(key), group.values(name)))
        yield f"<h2>{text(name)} by {text(key)}</h2>"
        yield chart(series, key, name)
        yield html_table(*summary_table(groups, name))
    if others := [name for name in fields if name not in chosen]:
        listing = ", ".join(others[:_MOST_FIELDS_NAMED]) + ", …" * (len(others) > _MOST_FIELDS_NAMED)
        yield f'<p class="quiet">More for --field: {text(listing)}</p>'
    columns = list(dict.fromkeys(name for group in groups for name in group.design))
    yield "<h2>Designs</h2>"
    yield html_table(["design", *columns], [[g.index, *map(g.design.get, columns)] for g in groups])


def _pick(flag: Value, names: list[str], problem: str) -> str:
    for name in (flag.text(), field_name(flag.text()), flag.text().removeprefix("design.")):
        if name in names:
            return name
    raise flag.error(f"{problem} '{flag.text()}'. {suggest(flag.text(), names)}")


def _keys_of(group: DesignRows) -> dict[str, Any]:
    return {"design_index": group.index, **dict(leaves(group.design)), **group.design, "label": group.label}


def series_names(groups: list[DesignRows], key: str) -> list[str]:
    """For each design, the line that it lies on: the simplest grouping in which no line has an x twice."""
    xs = [json.dumps(_keys_of(group).get(key)) for group in groups]
    varying = [
        name
        for name in dict.fromkeys(name for group in groups for name in group.design)
        if name not in (key.partition(".")[0], "repeats")
        and len({json.dumps(group.design.get(name)) for group in groups}) > 1
    ]

    def named_by(names: list[str]) -> list[str]:
        return [
            ", ".join(f"{n} = {json.dumps(g.design.get(n), ensure_ascii=False)}" for n in names)
            for g in groups
        ]

    labels = [group.label for group in groups]
    groupings = [
        *([labels] if len(set(labels)) < len(labels) else []),
        named_by([]),
        *(named_by([name]) for name in sorted(varying, key=_PLACEMENT_KEYS.__contains__) if name != "label"),
        named_by([name for name in varying if name not in _PLACEMENT_KEYS]),
        labels,
    ]
    one_each = [f"design {group.index} {group.label}".strip() for group in groups]
    fitting = [names for names in groupings if len(set(zip(names, xs, strict=True))) == len(groups)]
    return fitting[0] if fitting and fitting[0] is labels else min(fitting, key=_line_count, default=one_each)


def _line_count(names: list[str]) -> int:
    return len(set(names))


def _failures(failed: list[rows.Row]) -> Iterator[str]:
    if failed:
        yield "<h2>Failed repeats</h2>"
    for row in failed[:_MOST_FAILURES]:
        headline = f"design {row['design_index']}, repeat {row['repeat']}: {row.get('error')}"
        lines = "\n".join(map(str, row.get("last_lines") or ["(no output)"]))
        yield f"<div>{text(headline)}</div><pre>{text(lines)}</pre>"
    if len(failed) > _MOST_FAILURES:
        yield f'<p class="quiet">And {len(failed) - _MOST_FAILURES} more.</p>'
