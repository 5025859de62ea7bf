"""Tells a GPU that fails every cell from cells that fail on every GPU. It does no I/O.

A cell that fails at once is tried on another GPU of its node. The node's pool decides this alone.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from .quarantine import AT_ONCE

FAULTS_TO_SET_ASIDE = 3


@dataclass
class _Record:
    streak: int = 0
    """How many cells in a row have failed at once on it."""
    trials: set[int] = field(default_factory=set)
    """Those of them that are being tried elsewhere."""
    faults: int = 0
    """How many of them have passed elsewhere."""
    false_alarms: int = 0

    @property
    def is_suspect(self) -> bool:
        # Each false alarm doubles the streak that the next trial takes, so few cells run twice.
        return self.faults > 0 or self.streak + 1 >= 1 << self.false_alarms


class GpuTrials:
    def __init__(self) -> None:
        self._gpus: dict[str, _Record] = defaultdict(_Record)
        self._trials: set[int] = set()

    def left_out(self) -> set[str]:
        """The GPUs that are set aside, or that wait for their trials to end."""
        records = self._gpus.items()
        return {gpu for gpu, each in records if each.faults + len(each.trials) >= FAULTS_TO_SET_ASIDE}

    def failing(self) -> set[str]:
        """The GPUs whose last cell failed at once. A trial that fails there too would prove nothing."""
        return {gpu for gpu, record in self._gpus.items() if record.streak}

    def is_trial(self, cell: int) -> bool:
        return cell in self._trials

    def deserves_trial(self, cell: int, gpus: Sequence[str], wall: float, of_node: Sequence[str]) -> bool:
        """Whether a cell that has just failed on these GPUs should be tried on others."""
        others = set(of_node).difference(gpus, self.left_out())
        is_possible = wall < AT_ONCE and len(others) >= len(gpus) and cell not in self._trials
        return is_possible and any(self._gpus[gpu].is_suspect for gpu in gpus)

    def proven_faulty_by(self, cell: int, gpus: Sequence[str]) -> list[str]:
        """The GPUs that are set aside if the cell passes on these."""
        tested = (item for item in self._gpus.items() if cell in item[1].trials and item[0] not in gpus)
        return [gpu for gpu, record in tested if record.faults + 1 == FAULTS_TO_SET_ASIDE]

    def note(self, cell: int, gpus: Sequence[str], ok: bool, wall: float, begins_trial: bool) -> None:
        """Takes an attempt that passed, failed or timed out."""
        if cell in self._trials:
            self._trials.remove(cell)
            for gpu, tested in self._gpus.items():
                if cell in tested.trials:
                    tested.trials.remove(cell)
                    is_fault = ok and gpu not in gpus
                    tested.faults = tested.faults + 1 if is_fault else max(0, tested.faults - 1)
                    tested.false_alarms += not is_fault
        for gpu in gpus:
            record = self._gpus[gpu]
            if ok or wall >= AT_ONCE:
                self._gpus[gpu] = _Record(
                    false_alarms=record.false_alarms + bool(record.trials or record.faults)
                )
            else:
                record.streak += 1
                record.trials.update([cell] if begins_trial else ())
        self._trials.update([cell] if begins_trial else ())

    def forget(self, cell: int) -> None:
        """The cell has left this node, so its trial will not take place."""
        if cell in self._trials:
            self._trials.remove(cell)
            for record in self._gpus.values():
                record.trials.discard(cell)
