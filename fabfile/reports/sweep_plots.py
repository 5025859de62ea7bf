"""The plots in a sweep's report."""

from __future__ import annotations

import base64
import json
import re

from ..config.value import Section, Value
from ..errors import InputError
from .results.data import Data, is_amount
from .results.plot import plot_bytes
from .results.query import answer

_REPLICATE = re.compile(r"params\.(rep|repeat|repetition|replicate|replication|seed|trial|fold)s?", re.I)
_MOST_VALUES = (200, 8, 6)
"""Of the key on the x axis, of the key of the lines, and of the key of the panels."""
_MOST_FIELDS = 4


def sweep_plots(data: Data, options: Section) -> tuple[list[tuple[str, str]], str]:
    """The title and data address of each plot, and a note. What `by` and `field` do not say is guessed."""
    by = options.get("by") or Value.of(likely_keys(data), "--by")
    fields = [name for text in options.or_blank("field").texts() for name in text.split(",")]
    is_asked_for = "by" in options or "field" in options
    if is_asked_for and not by.texts():
        raise InputError("no parameter suits the x axis. Name one with --by.")
    plots = []
    try:
        for field in (
            (fields or list(map(data.label, data.numeric_fields()[:_MOST_FIELDS]))) if by.texts() else ()
        ):
            question = Section(options.origin)
            question.update(by=by, field=Value(field, "--field"))
            if plot := answer(data, question)._plot:
                picture = base64.b64encode(plot_bytes(plot, "svg")).decode()
                plots.append((f"{field} by {', '.join(plot.by)}", f"data:image/svg+xml;base64,{picture}"))
    except InputError as error:
        if is_asked_for:
            raise
        return [], f"There are no plots, because {error}"
    return plots, "report --by and --field choose other plots." if plots else ""


def likely_keys(data: Data) -> list[str]:
    """The varying parameters that are no replicate's number. A number with many values goes on the x axis."""
    values = {
        key: {json.dumps(row.get(key)) for row in data.rows}
        for key in data.varying(data.params)
        if not _REPLICATE.fullmatch(key)
    }
    left = sorted(values, key=lambda key: (not is_amount(data.rows[0].get(key)), -len(values[key])))
    chosen = []
    for most in _MOST_VALUES:
        if key := next((key for key in left if len(values[key]) <= most), None):
            left.remove(key)
            chosen.append(key)
            left.sort(
                key=lambda key: is_amount(data.rows[0].get(key))
            )  # methods make better lines than numbers
    return chosen
