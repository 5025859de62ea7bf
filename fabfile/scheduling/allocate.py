"""Decides which cell may start now. Slots and GPUs are allocated whole, and the oldest request comes first."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..protocol.sweep.journal import NodeSize


class Allocation(NamedTuple):
    choice: int
    """The position of the request that it meets."""
    slots: list[int]
    gpus: list[str]


def allocate(
    node: NodeSize,
    held: Iterable[Mapping[str, Any]],
    older: Iterable[tuple[int, int]],
    requests: list[tuple[int, int]],
) -> Allocation | None:
    """Each request is a number of slots and of GPUs. Other pools made the `older` ones, and ours come best first.

    A request that must wait keeps what it needs from those behind it, so a wide cell is never starved.
    """
    busy_slots: set[int] = set()
    busy_gpus: set[str] = set()
    for holding in held:
        busy_slots.update(holding.get("slots", ()))
        busy_gpus.update(holding.get("gpus", ()))
    free_gpus = [gpu for gpu in node["gpus"] if gpu not in busy_gpus]
    slots_left, gpus_left = node["slots"] - len(busy_slots), len(free_gpus)
    ahead = list(older)
    for position, (slots, gpus) in enumerate([*ahead, *requests]):
        # A node may have shrunk since a cell was queued. The cell then takes all of it.
        slots, gpus = min(slots, node["slots"]), min(gpus, len(node["gpus"]))
        if position >= len(ahead) and slots <= slots_left and gpus <= max(0, gpus_left):
            free_slots = [slot for slot in range(node["slots"]) if slot not in busy_slots]
            return Allocation(position - len(ahead), free_slots[:slots], free_gpus[:gpus])
        slots_left -= slots
        gpus_left -= gpus
    return None
