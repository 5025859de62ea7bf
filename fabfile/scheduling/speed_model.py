"""Learns from finished cells how fast each node is, and how long a unit of cost takes. It does no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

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
        """On a node of speed 1."""
        self._sums: dict[tuple[str, str], list[float]] = {}
        self._evidence: Counter[str] = Counter()
        self._cells: Counter[str] = Counter()
        self._is_stale = False

    def pin(self, speeds: Mapping[str, float]) -> None:
        """Speeds that hosts.yaml gives are taken as they are."""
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
            self._cells[alias] += 1
            self._is_stale = True

    def refit(self) -> None:
        if not self._is_stale:
            return
        self._is_stale = False
        measured = {alias: self.priors.get(alias, 1.0) for alias in self._cells}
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
        walls: dict[str, float] = {}
        for (alias, _), (_, wall) in self._sums.items():
            walls[alias] = walls.get(alias, 0) + wall
        known = [alias for alias, wall in walls.items() if wall / self._cells[alias] >= _TOO_BRIEF]
        return {alias: round(self.speeds[alias], 4) for alias in known} if len(known) > 1 else {}
