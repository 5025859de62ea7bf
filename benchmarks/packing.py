"""How closely cells of 1 to 8 GB are packed. They declare their memory and sleep, so the machine need not have it."""

import random

from .measure import Entry, Scoreboard
from .rig import rig

_NODES = {"small": (4, 16), "narrow": (4, 32), "wide": (8, 24)}
"""Slots, and GB of memory."""


def _lower_bound(cells: list[dict[str, int]]) -> float:
    """In seconds: all the cells' time over all slots, or their time times their memory over all memory."""
    slots, memory = map(sum, zip(*_NODES.values(), strict=True))
    by_slots = sum(cell["ms"] for cell in cells) / slots
    return max(by_slots, sum(cell["ms"] * cell["gb"] for cell in cells) / memory) / 1000


def mixed_memory(board: Scoreboard) -> None:
    draw = random.Random(1)
    cells = [{"ms": draw.randint(1000, 3000), "gb": draw.randint(1, 8)} for _ in range(400)]
    bound = _lower_bound(cells)
    with rig() as fleet:
        for alias, (slots, memory) in _NODES.items():
            fleet.add_node(alias, slots=slots, memory=f"{memory}G")
        fleet.write(
            "sweep.yaml", {"command": "sleep {ms}e-3", "cost": "ms", "memory": "gb * 1G", "cells": cells}
        )
        entry = Entry(
            lambda: fleet.fabfleet("scatter", "--configs", "sweep.yaml"),
            fleet.start_afresh,
            lambda: fleet.assert_all_ok(len(cells)),
        )
        (ours,) = board.race(
            f"400 cells of 1 to 8 GB; the bound is {bound:.1f} s", {"fabfleet": entry}
        ).values()
    board.at_most("Mixed memory: time ÷ lower bound", ours / bound, 1.15)
