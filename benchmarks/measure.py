"""Interleaved runs, their medians and spreads, and the targets that they are held to."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate


class Entry(NamedTuple):
    """Only `work` is timed. `check` shows that it did its job, and may return a figure to use instead."""

    work: Callable[[], object]
    before: Callable[[], object] = lambda: None
    check: Callable[[], float | None] = lambda: None


class Target(NamedTuple):
    what: str
    measured: str
    target: str
    verdict: str


class Scoreboard:
    def __init__(self, runs: int) -> None:
        self.runs = runs
        self.targets: list[Target] = []

    def race(
        self, title: str, entries: Mapping[str, Entry], *, short: bool = False, unit: str = "s"
    ) -> dict[str, float]:
        """Runs each entry in turn, round after round, so that a drift in the machine's speed hits all alike."""
        samples: dict[str, list[float]] = {name: [] for name in entries}
        for _ in range(self.runs * (3 if short else 1)):
            for name, entry in entries.items():
                entry.before()
                began = time.perf_counter()
                entry.work()
                seconds = time.perf_counter() - began
                figure = entry.check()
                samples[name].append(seconds if figure is None else figure)
        return self.show(title, samples, unit)

    def show(self, title: str, samples: Mapping[str, Sequence[float]], unit: str) -> dict[str, float]:
        medians = {name: statistics.median(values) for name, values in samples.items()}
        rows = [
            [name, medians[name], min(values), max(values), len(values)] for name, values in samples.items()
        ]
        headers = [title, f"median, {unit}", "least", "most", "runs"]
        print("\n" + tabulate(rows, headers, "github", floatfmt=".3g"), flush=True)
        return medians

    def at_most(self, what: str, measured: float, limit: float) -> None:
        self._hold(what, measured, f"≤ {limit:g}", measured <= limit)

    def at_least(self, what: str, measured: float, limit: float) -> None:
        self._hold(what, measured, f"≥ {limit:g}", measured >= limit)

    def _hold(self, what: str, measured: float, target: str, is_met: bool) -> None:
        self.targets.append(Target(what, f"{measured:.3g}", target, "met" if is_met else "MISSED"))
        print("{}: {} (target {}) {}".format(*self.targets[-1]), flush=True)
