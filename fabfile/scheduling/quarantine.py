"""Tells a node that fails every cell from cells that fail on every node. It does no I/O.

When a node has failed several cells in a row, each at once, while others succeed, one of those cells is
tried elsewhere. If it passes there, the node is at fault.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

AT_ONCE = 30.0
_STREAK_OF_A_NEW_NODE = 3
_STREAK_OF_A_PROVEN_NODE = 12
_EAGER_TRIALS = 2


class _Record:
    def __init__(self) -> None:
        self.streak: list[int] = []
        self.successes = self.failed_trials = 0
        self.trial: int | None = None

    @property
    def is_suspect(self) -> bool:
        # Each trial that clears the node doubles what the next one takes, so few cells run twice.
        if self.successes:
            return len(self.streak) >= _STREAK_OF_A_PROVEN_NODE << self.failed_trials
        if self.failed_trials < _EAGER_TRIALS:
            return len(self.streak) + self.failed_trials >= _STREAK_OF_A_NEW_NODE
        return len(self.streak) >= _STREAK_OF_A_NEW_NODE << self.failed_trials


class Quarantine:
    def __init__(self) -> None:
        self._nodes: dict[str, _Record] = defaultdict(_Record)
        self._trials: dict[int, str] = {}
        self.faulty: set[str] = set()

    def is_suspect(self, alias: str) -> bool:
        record = self._nodes[alias]
        return record.trial is not None or record.is_suspect

    def is_trial(self, cell: int) -> bool:
        return cell in self._trials

    def note(self, alias: str, cell: int, ok: bool, wall: float) -> None:
        """Takes a cell's final outcome on a node."""
        record = self._nodes[alias]
        record.successes += ok
        if not ok and wall < AT_ONCE:
            record.streak.append(cell)
        elif alias not in self.faulty:
            record.streak.clear()
        if (suspect := self._trials.pop(cell, None)) is not None:
            tested = self._nodes[suspect]
            tested.trial = None
            tested.failed_trials += not ok
            if cell in record.streak:  # it has failed on two nodes
                record.streak.remove(cell)
            if ok and suspect != alias and tested.streak:
                self.faulty.add(suspect)

    def take_reruns(self, can_move: Callable[[int, str], bool]) -> list[tuple[int, str]]:
        """Failed cells to run elsewhere, each with the node that it must avoid."""
        reruns = []
        anyone_succeeds = any(record.successes and not record.is_suspect for record in self._nodes.values())
        for alias, record in list(self._nodes.items()):
            if alias in self.faulty:
                reruns += [(cell, alias) for cell in record.streak if can_move(cell, alias)]
                record.streak.clear()
            elif anyone_succeeds and record.trial is None and record.is_suspect:
                order = reversed(record.streak) if record.failed_trials % 2 else record.streak
                record.trial = next((cell for cell in order if can_move(cell, alias)), None)
                if record.trial is not None:
                    record.streak.remove(record.trial)
                    self._trials[record.trial] = alias
                    reruns.append((record.trial, alias))
        return reruns
