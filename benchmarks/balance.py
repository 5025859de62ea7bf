"""How close to the best possible time a sweep ends on nodes of unequal speed.

Cells sleep, for their cost times the node's slowness, so that 12 slots need not have 12 cores.
"""

import random

from .measure import Entry, Scoreboard
from .rig import Rig, rig

NODES = {"fast": (4, 10), "medium": (3, 15), "slow": (3, 20), "slowest": (2, 30)}
"""Slots, and tenths of a millisecond for each unit of cost."""
_SLEEP = "sleep $((cost * SLOWNESS))e-4"


def set_up(fleet: Rig, costs: list[int]) -> dict[str, Entry]:
    for alias, (slots, slowness) in NODES.items():
        fleet.add_node(alias, slots=slots, env={"SLOWNESS": slowness})
    rows = [{"cost": cost} for cost in costs]
    fleet.write("sweep.yaml", {"command": "cost={cost}; " + _SLEEP, "cost": "cost", "cells": rows})
    shares: dict[str, list[int]] = {alias: [] for alias in NODES}
    for cost in sorted(costs, reverse=True):
        shares[min(NODES, key=lambda alias: sum(shares[alias]) / NODES[alias][0])].append(cost)
    scripts = [
        fleet.remote(
            alias,
            f"echo {' '.join(map(str, shares[alias]))} | "
            f"SLOWNESS={slowness} xargs -P {slots} -n 1 sh -c 'cost=$0; {_SLEEP}'",
        )
        for alias, (slots, slowness) in NODES.items()
    ]

    def sweep() -> None:
        fleet.fabfleet("scatter", "--configs", "sweep.yaml")

    def check() -> None:
        fleet.assert_all_ok(len(costs))

    return {
        "fabfleet, first run": Entry(sweep, fleet.start_afresh, check),
        "fabfleet, second run": Entry(sweep, fleet.close_masters, check),
        "fixed split with xargs": Entry(lambda: fleet.at_once(scripts)),
    }


def mixed_costs() -> list[int]:
    draw = random.Random(1)
    return [draw.randint(200, 1800) for _ in range(300)]


def unknown_speeds(board: Scoreboard) -> None:
    costs = mixed_costs()
    bound = sum(costs) / 1e4 / sum(slots / slowness for slots, slowness in NODES.values())
    assert max(costs) * 30 / 1e4 <= 0.1 * sum(costs) / 1e3
    with rig() as fleet:
        entries = set_up(fleet, costs)
        del entries["fabfleet, second run"]
        ours, fixed = board.race(f"300 cells on 12 slots; the bound is {bound:.1f} s", entries).values()
    print(f"The fixed split takes {fixed / bound:.2f} of the bound")
    board.at_most("Unknown speeds: time ÷ lower bound", ours / bound, 1.1)


def _longest_first(costs: list[int]) -> float:
    """The time of a plan that knows the true speeds, and gives each cell the slot where it ends first."""
    slots = [[0.0, slowness / 1e4] for count, slowness in NODES.values() for _ in range(count)]
    for cost in sorted(costs, reverse=True):
        best = min(slots, key=lambda slot: slot[0] + cost * slot[1])
        best[0] += cost * best[1]
    return max(end for end, _ in slots)


def remembered_speeds(board: Scoreboard) -> None:
    costs = [round(20_000 * 0.88**rank) for rank in range(30)]
    ideal = _longest_first(costs)
    with rig() as fleet:
        title = f"30 cells of unequal cost; longest-first takes {ideal:.1f} s"
        first, second, fixed = board.race(title, set_up(fleet, costs)).values()
    print(f"The first run takes {first / ideal:.2f} of that, and the fixed split {fixed / ideal:.2f}")
    board.at_most("Remembered speeds: time ÷ longest-first", second / ideal, 1.1)
