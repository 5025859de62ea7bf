"""Suggests a sweep's `memory` from what its cells used."""

import math
from collections import defaultdict

from ..protocol.resources import memory_text
from ..sweep.results import records_with
from ..sweep.store import Store
from .text import plural, printable

_HEADROOM = 1.2
_LEAST = 50


def memory_advice(store: Store) -> list[str]:
    """One line for each sweep file, unless it declares no memory and its cells use less than 100 MB."""
    is_declared = any("has_memory" in settings for settings in store.header["recipes"])
    peaks: dict[str, dict[int, float]] = defaultdict(dict)
    ended: dict[str, list[int]] = defaultdict(list)
    for record in records_with(store, "max_rss_mb", b"" if is_declared else rb"\d{3}"):
        verdict, cell = store.records.verdicts.get(record["cell"]), store.cells[record["cell"]]
        if verdict and verdict.id == record["id"] and (cell.needs.memory or record["max_rss_mb"] >= 100):
            peaks[cell.config][record["cell"]] = record["max_rss_mb"] * 1e6 / 2**20
            if record.get("cause") == "memory":
                ended[cell.config].append(record["cell"])
    return [printable(f"{path}: {_advice(store, peaks[path], ended[path])}") for path in sorted(peaks)]


def _advice(store: Store, peaks: dict[int, float], ended: list[int]) -> str:
    limits = {number: store.cells[number].needs.memory for number in peaks}
    is_formula = len(set(limits.values())) > 1 and all(limits.values())
    if ended:
        # They were ended on their way up, so their peaks are only a least value.
        more = _rounded_up(max(max(2 * limits[number], _HEADROOM * peaks[number]) for number in ended))
        which = " for the largest of them" if is_formula else ""
        return f"{plural(len(ended), 'cell')} ran out of memory. Try memory: {more}{which}."
    most = max(1, *peaks.values())
    if is_formula:
        share = max(peak / limits[number] for number, peak in peaks.items())
        needed = max(max(_HEADROOM * peak, _LEAST) / limits[number] for number, peak in peaks.items())
        factor = math.ceil(100 * needed) / 100
        used = f"cells used up to {memory_text(most)}, and up to {share:.0%} of their memory"
        return f"{used}. Suggested: {factor:g} times the formula."
    who = "cells" if any(limits.values()) else "single processes"
    return f"{who} used up to {memory_text(most)}. Suggested: memory: {_rounded_up(_HEADROOM * most)}"


def _rounded_up(memory: float) -> str:
    step = _LEAST if memory <= 1000 else 512 if memory < 8192 else 1024
    return memory_text(step * math.ceil(memory / step))
