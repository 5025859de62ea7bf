"""Estimates nodes' speeds, how long cells usually take, which are slow, and when a sweep will end.

It does no I/O. A cell's rate is its wall time for each unit of cost, on a node of speed 1.
"""

from __future__ import annotations

import math
import random
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .plan import Needs

_ROUNDS = 6
_TOO_BRIEF = 0.05
"""Cells shorter than this measure how fast a node starts processes, and not how fast it computes."""


class SpeedModel:
    """Fits wall = cost × scale ÷ speed, with a scale for each sweep file, since their costs need not agree."""

    def __init__(self, priors: Mapping[str, float]) -> None:
        self.priors = dict(priors)
        self.pinned: set[str] = set()
        self.speeds = dict(priors)
        self.seconds_per_cost: float | None = None
        """The seconds that a unit of cost takes on a node of speed 1."""
        self._sums: dict[tuple[str, str], list[float]] = {}
        self._evidence: Counter[str] = Counter()
        self._cells: Counter[tuple[str, str]] = Counter()
        self._shortest: dict[str, float] = {}
        self._is_stale = False

    def pin(self, speeds: Mapping[str, float]) -> None:
        """Fixes the speeds that hosts.yaml gives, so that no measurement changes them."""
        self.pinned = set(speeds)
        self.priors |= speeds
        self.speeds |= speeds

    def speed(self, alias: str) -> float:
        return self.speeds.get(alias, 1.0)

    def add(self, alias: str, config: str, cost: float, wall: float, has_formula: bool) -> None:
        if cost > 0 and wall > 0:
            sums = self._sums.setdefault((alias, config), [0.0, 0.0])
            sums[0] += cost
            sums[1] += wall
            # Without a formula, a long cell is more likely a big one than a sign of a slow node.
            self._evidence[alias] += 100 if has_formula else 1
            self._cells[alias, config] += 1
            self._shortest[config] = min(wall, self._shortest.get(config, wall))
            self._is_stale = True

    def refit(self) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        measured = {alias: self.priors.get(alias, 1.0) for alias in self._evidence}
        for _ in range(_ROUNDS):
            scales = self._ratios(
                1, {key: (wall * measured[key[0]], cost) for key, (cost, wall) in self._sums.items()}
            )
            fitted = self._ratios(
                0, {key: (cost * scales[key[1]], wall) for key, (cost, wall) in self._sums.items()}
            )
            measured |= {alias: speed for alias, speed in fitted.items() if alias not in self.pinned}
        for alias, speed in measured.items():
            trust = self._evidence[alias] / (self._evidence[alias] + 4)
            self.speeds[alias] = speed**trust * self.priors.get(alias, 1.0) ** (1 - trust)
        seconds = sum(wall * self.speeds[alias] for (alias, _), (_, wall) in self._sums.items())
        self.seconds_per_cost = seconds / sum(cost for cost, _ in self._sums.values())

    @staticmethod
    def _ratios(part: int, fractions: dict[tuple[str, str], tuple[float, float]]) -> dict[str, float]:
        """Sum of numerators ÷ sum of denominators, for each alias (part 0) or each file (part 1)."""
        totals: dict[str, list[float]] = {}
        for key, (above, below) in fractions.items():
            total = totals.setdefault(key[part], [0.0, 0.0])
            total[0] += above
            total[1] += below
        return {name: above / below for name, (above, below) in totals.items()}

    def worth_remembering(self) -> dict[str, float]:
        self.refit()
        known = {alias for alias, config in self._sums if self._shows_speed(alias, config)}
        return {alias: round(self.speeds[alias], 4) for alias in sorted(known)} if len(known) > 1 else {}

    def _shows_speed(self, alias: str, config: str) -> bool:
        """False if start-up, which a cost leaves out, may be why this node's cells took long for their cost.

        Start-up takes no longer than the file's shortest cell, and it weighs alike on cells of like cost.
        """
        keys = [key for key in self._sums if key[1] == config]
        usual_cost = sum(self._sums[key][0] for key in keys) / sum(self._cells[key] for key in keys)
        cost, wall = (total / self._cells[alias, config] for total in self._sums[alias, config])
        return wall >= _TOO_BRIEF and (cost >= usual_cost / 2 or wall >= 3 * self._shortest[config])


_FEWEST = 3
"""So many cells of a file must have finished before one is called slow."""
_MOST_SAMPLES = 1000
_SLOW_FACTOR = 3
_UNTRIED_FACTOR = 10
_SLOW_SECONDS = 5
_LONGEST_START = 30


class TimedCell(Protocol):
    config: str
    cost: float
    needs: Needs
    params: dict[str, Any]


class CellTime(NamedTuple):
    """A cell with its node, and its wall time or its age."""

    cell: int
    node: str
    seconds: float


class _FileModel:
    """The usual rate of one sweep file's cells: the median, raised for parameter values that take longer.

    That is what tells a big cell from a hung one where there is no cost formula, or a poor one.
    """

    def __init__(self, rates: list[tuple[TimedCell, float]], walls: list[float], has_formula: bool) -> None:
        from statistics import median  # It takes a megabyte, and most peers never need it.

        self.mean = sum(cell.cost * rate for cell, rate in rates) / sum(cell.cost for cell, _ in rates)
        self.count = len(rates)
        self.shortest = min(_LONGEST_START, *walls)
        self._has_formula = has_formula
        self._median = median(rate for _, rate in rates)
        self._highest = max(rate for _, rate in rates)
        groups: dict[str, dict[str, list[float]]] = {}
        for cell, rate in rates:
            for key, value in cell.params.items():
                groups.setdefault(key, {}).setdefault(repr(value), []).append(rate)
        # A parameter whose values hardly repeat, such as a random one, does not tell which cells are similar.
        self._factors = {
            key: {value: max(1, median(own) / self._median) for value, own in by_value.items()}
            for key, by_value in groups.items()
            if 2 * len(by_value) <= len(rates)
        }
        misses = sorted(rate / self.usual(cell) for cell, rate in rates)
        # Wide scatter widens the margin, and so does a tenth of cells that are long. Three outliers never do.
        last = len(misses) - 1
        scatter, tail = misses[last * 3 // 4] ** 3, misses[max(0, min(last * 9 // 10, last - 3))]
        self._margin = max(_SLOW_FACTOR, 2 * scatter, 2 * tail)

    def _factors_of(self, cell: TimedCell) -> list[float | None]:
        return [known.get(repr(cell.params.get(key))) for key, known in self._factors.items()]

    def usual(self, cell: TimedCell) -> float:
        return min(self._highest, self._median * math.prod(filter(None, self._factors_of(cell))))

    def limit(self, cell: TimedCell) -> float:
        limit = self._margin * self.usual(cell)
        if not self._has_formula and None in self._factors_of(cell):
            return max(limit, _UNTRIED_FACTOR * self._highest)
        return limit


class Timing:
    def __init__(
        self, cells: Sequence[TimedCell], ok: Iterable[CellTime], speeds: SpeedModel, priced: set[str]
    ) -> None:
        """Learns from the cells in `ok`, and adds them to `speeds`. `priced` are the files with a cost formula."""
        self._cells = cells
        self._speeds = speeds
        by_file: dict[str, list[CellTime]] = {}
        for sample in ok:
            if sample.seconds > 0 and cells[sample.cell].cost > 0:
                by_file.setdefault(cells[sample.cell].config, []).append(sample)
        for config, samples in by_file.items():
            if len(samples) > _MOST_SAMPLES:
                samples[:] = random.Random(0).sample(samples, _MOST_SAMPLES)
            # Cap each sample: a node's speed comes from sums, which one hung cell would decide.
            rates = sorted(wall / cells[number].cost for number, _, wall in samples)
            cap = _SLOW_FACTOR * rates[int(0.9 * (len(rates) - 1))]
            for number, node, wall in samples:
                cost = cells[number].cost
                speeds.add(node, config, cost, min(wall, cap * cost), config in priced)
        speeds.refit()
        self._files = {
            config: _FileModel(
                [(cells[n], wall * speeds.speed(node) / cells[n].cost) for n, node, wall in samples],
                [sample.seconds for sample in samples],
                config in priced,
            )
            for config, samples in by_file.items()
        }

    def usual(self, number: int, node: str) -> float | None:
        """The usual seconds of similar cells on that node, or None until a cell of its file has passed."""
        cell = self._cells[number]
        if not (model := self._files.get(cell.config)):
            return None
        return max(model.shortest, model.usual(cell) * cell.cost / self._speeds.speed(node))

    def is_slow(self, number: int, node: str, seconds: float) -> bool:
        cell = self._cells[number]
        model = self._files.get(cell.config)
        if seconds < _SLOW_SECONDS or not model or model.count < _FEWEST:
            return False
        limit = model.limit(cell) * cell.cost / self._speeds.speed(node)
        usual = self.usual(number, node) or 0
        return seconds > max(limit, _SLOW_FACTOR * model.shortest, usual + _SLOW_SECONDS)

    def backlog(self, numbers: Iterable[int]) -> float:
        """The slot-seconds that these cells need at speed 1."""
        rates = {config: model.mean for config, model in self._files.items()}
        other = self._speeds.seconds_per_cost or 0
        cells = (self._cells[number] for number in numbers)
        return sum(cell.cost * cell.needs.slots * rates.get(cell.config, other) for cell in cells)

    def seconds_left(self, running: Iterable[CellTime], backlog: float) -> float | None:
        """The seconds until all but the slow cells have ended, on the slots that work now.

        `backlog` is what the method `backlog` gives for the queued cells.
        """
        if (scale := self._speeds.seconds_per_cost) is None:
            return None
        power = longest = 0.0
        for number, node, age in running:
            if not self.is_slow(number, node, age):
                cell, speed = self._cells[number], self._speeds.speed(node)
                usual = self.usual(number, node) or scale * cell.cost / speed
                left = max(usual - age, 0.1 * age)
                longest = max(longest, left)
                power += cell.needs.slots * speed
                backlog += left * cell.needs.slots * speed
        return max(longest, backlog / power) if power else None
