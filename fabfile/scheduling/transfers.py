"""Moves cells between nodes' queues in an order that no crash can turn into a lost cell. It does no I/O.

Each open cell has one owner: the node where it should run. To move, it is first held where it is,
then added at its owner, and only then dropped. So some node has it at every instant, and while the
controller lives it can start on only one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from enum import Enum


class Copy(Enum):
    """What a node has of a cell."""

    QUEUED = "queued"
    HELD = "held"
    RUNNING = "running"
    CHANGING = "changing"
    """An order is on its way, so the node may have it in any state or not at all."""


@dataclass
class Orders:
    add: list[int] = field(default_factory=list)
    hold: list[int] = field(default_factory=list)
    drop: list[int] = field(default_factory=list)
    cancel: list[int] = field(default_factory=list)


class CellTransfers:
    def __init__(self, open_cells: Iterable[int], takes_cells: Callable[[str], bool]) -> None:
        self.owner: dict[int, str | None] = dict.fromkeys(open_cells)
        self.copies: dict[str, dict[int, Copy]] = defaultdict(dict)
        self.to_review: dict[str, set[int]] = defaultdict(set)
        self._holders: list[tuple[str, ...]] = []
        """By cell, the nodes that have a copy. Equal tuples are shared, to keep a large run small."""
        self._shared: dict[tuple[str, ...], tuple[str, ...]] = {}
        self._takes_cells = takes_cells

    def assign(self, cell: int, alias: str | None) -> None:
        """Opens the cell, if it was closed."""
        self.owner[cell] = alias
        self.review(cell)

    def close(self, cell: int) -> None:
        self.owner.pop(cell, None)
        self.review(cell)

    def observe(self, alias: str, cell: int, copy: Copy | None) -> None:
        others = tuple(holder for holder in self._holders_of(cell) if holder != alias)
        if copy is None:
            self.copies[alias].pop(cell, None)
            self.to_review[alias].discard(cell)  # or every finished cell would wake its node's thread
        else:
            self.copies[alias][cell] = copy
        holders = (*others, alias) if copy else others
        if cell >= len(self._holders):
            self._holders += [()] * (cell + 1 - len(self._holders))
        self._holders[cell] = self._shared.setdefault(holders, holders)
        if copy is not Copy.CHANGING:
            self.review(cell)

    def _holders_of(self, cell: int) -> tuple[str, ...]:
        return self._holders[cell] if cell < len(self._holders) else ()

    def review(self, cell: int) -> None:
        owner, holders = self.owner.get(cell), self._holders_of(cell)
        is_settled = holders == (owner,) and self.copies[holders[0]][cell] is not Copy.HELD
        if is_settled:
            self.to_review[holders[0]].discard(cell)
        else:
            for alias in (*holders, owner) if owner else holders:
                self.to_review[alias].add(cell)

    def orders(self, alias: str) -> Orders:
        """What that node should do now. The state of each cell named must be observed afterwards."""
        orders = Orders()
        for cell in sorted(self.to_review.pop(alias, ())):
            order = self._order(alias, cell, orders)
            if order is not None:
                order.append(cell)
                self.observe(alias, cell, Copy.CHANGING)
        return orders

    def _order(self, alias: str, cell: int, orders: Orders) -> list[int] | None:
        here = self.copies[alias].get(cell)
        if cell not in self.owner:
            return orders.cancel if here else None
        owner = self.owner[cell]
        if owner is None:
            return None
        if owner == alias:
            could_start = any(self.copies[other][cell] is not Copy.HELD for other in self._holders_of(cell))
            return orders.add if not could_start and self._takes_cells(alias) else None
        there = self.copies[owner].get(cell)
        if here is Copy.RUNNING:
            return orders.cancel if there is Copy.RUNNING else None
        if here and there in (Copy.QUEUED, Copy.RUNNING):
            return orders.drop
        return orders.hold if here is Copy.QUEUED and self._takes_cells(owner) else None
