"""The nodes that a sweep may use, as the planner sees them."""

from typing import Any

from ....common.files import write_json
from ....errors import InputError
from ....inventory.inventory import Inventory
from ....inventory.node import MAX_SLOTS, Node
from ....runs.speeds import remembered_speeds
from ....scheduling.plan import Capacity, Shares
from ....scheduling.speed_model import SpeedModel
from ...files import SweepFile
from ...store import Store

ASSIGNMENT = "cluster_assignment.json"


def starting_speeds(inventory: Inventory, nodes: list[Node]) -> SpeedModel:
    speeds = SpeedModel(remembered_speeds(inventory.project))
    speeds.pin(given_speeds(nodes))
    return speeds


def given_speeds(nodes: list[Node]) -> dict[str, float]:
    return {node.alias: node.speed for node in nodes if node.speed}


def capacity(node: Node, cores: int | None, speed: float = 1.0) -> Capacity:
    return Capacity(node.alias, node.slots or cores or 1, len(node.gpus), frozenset(node.tags), speed)


def refuse_misfits(files: list[SweepFile], nodes: list[Node]) -> None:
    sizes = [capacity(node, MAX_SLOTS) for node in nodes]
    for file in files:
        for needs, cell in {cell.needs: cell for cell in reversed(file.cells)}.items():
            if not any(size.lanes(needs) for size in sizes):
                wants = {
                    "tags": (
                        f"the tags {', '.join(needs.tags)}",
                        any(s.tags.issuperset(needs.tags) for s in sizes),
                    ),
                    "gpus": (f"{needs.gpus} GPUs", any(size.gpus >= needs.gpus for size in sizes)),
                    "slots": (f"{needs.slots} slots", any(size.slots >= needs.slots for size in sizes)),
                }
                asked = [key for key in wants if key in file.keys]
                origin = file.keys[next((key for key in asked if not wants[key][1]), asked[0])]
                listed = " and ".join(wants[key][0] for key in asked)
                raise InputError(
                    f"{origin.place}: cell {cell.index} needs {listed}, and fits none of the nodes"
                )


def write_assignment(store: Store, sizes: list[Capacity], shares: Shares) -> dict[str, Any]:
    def describe(number: int) -> dict[str, Any]:
        cell = store.cells[number]
        return {"config": cell.config, "cell": cell.index, "cost": cell.cost, "name": cell.name}

    assignment = {
        "nodes": {size.alias: size.slots for size in sizes},
        "assignment": {size.alias: list(map(describe, shares.get(size.alias, ()))) for size in sizes},
    }
    write_json(str(store.run.path / ASSIGNMENT), assignment)
    return assignment
