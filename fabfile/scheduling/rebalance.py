"""Decides which cells an idle node takes from the others, and moves them safely. It does no I/O.

Times are in cost per unit of speed. A cell's share of a node is one over the number of such cells that the
node can run at once.
"""

from __future__ import annotations

import functools
import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum

from .plan import Capacity, Needs, PlannedCell

_LOOK_AHEAD_SECONDS = 0.5
"""A node counts as idle this long before its queue runs dry, since a move takes three round trips."""
_UNREADY_TIMEOUT = 2.0
"""How long cells wait for a node that is not ready, while another is idle."""


@dataclass
class Load:
    """The cells that a node owns."""

    node: Capacity
    waiting: dict[Needs, dict[int, None]] = field(default_factory=dict)
    """The queued cells by their needs. They are keys of a dict, which takes less memory than a set."""
    backlog: float = 0.0
    """The cost of the waiting cells, each times its share."""
    running: dict[int, float] = field(default_factory=dict)
    """By running cell, when it began."""
    others: int = 0
    """Slots that other runs hold."""
    others_gpus: float = 0
    unready_since: float | None = None
    pinned: set[int] = field(default_factory=set)
    """Cells that no other node may take."""

    def share(self, needs: Needs) -> float:
        return 1 / (self.node.lanes(needs) or 1)

    def share_of_others(self, needs: Needs) -> float:
        """The share of the node that other runs keep from such cells. Cells that need GPUs leave slots to spare."""
        node, lanes = self.node, self.node.lanes(needs)
        if not (needs.gpus and lanes) or self.others + len(self.running) * needs.slots >= node.slots:
            return self.others / node.slots
        return max(self.others_gpus / node.gpus, 1 - (node.slots - self.others) / (lanes * needs.slots))

    def enqueue(self, numbers: Iterable[int], cells: Sequence[PlannedCell]) -> None:
        for needs, alike in itertools.groupby(numbers, lambda number: cells[number].needs):
            waiting, share = self.waiting.setdefault(needs, {}), self.share(needs)
            for number in alike:
                if number not in waiting:
                    waiting[number] = None
                    self.backlog += cells[number].cost * share

    def dequeue(self, number: int, cell: PlannedCell) -> None:
        waiting = self.waiting.get(cell.needs)
        if waiting and number in waiting:
            del waiting[number]
            if not waiting:
                waiting.clear()  # only this frees its memory
            is_last = not (waiting or self.count)
            self.backlog = 0.0 if is_last else max(0.0, self.backlog - cell.cost * self.share(cell.needs))

    @property
    def count(self) -> int:
        return sum(map(len, self.waiting.values()))

    def all_waiting(self) -> list[int]:
        return [number for numbers in self.waiting.values() for number in numbers]


class Forecast:
    """One instant's view of when nodes will be free."""

    def __init__(self, cells: Sequence[PlannedCell], seconds_per_cost: float | None, now: float) -> None:
        self._cells = cells
        self._scale = seconds_per_cost
        self._now = now

    def remaining(self, load: Load, number: int) -> float:
        expected = self._cells[number].cost / load.node.speed
        elapsed = (self._now - load.running[number]) / self._scale if self._scale else 0
        # The longer a cell has overrun, the longer it is likely to go on.
        return max(expected - elapsed, 0.1 * elapsed, elapsed - expected)

    def finish(self, load: Load) -> float:
        """When the node would finish, if its work could be spread evenly over its slots."""
        running = sum(self.remaining(load, n) * load.share(self._cells[n].needs) for n in load.running)
        usable = max(load.node.slots - load.others, load.node.slots / 2) / load.node.slots
        return (running + load.backlog / load.node.speed) / usable

    def _room(self, load: Load) -> float:
        """The share of the node that nothing runs on."""
        taken = sum(load.share(self._cells[number].needs) for number in load.running)
        return 1 + 1e-9 - taken - load.others / load.node.slots

    def _spare(self, load: Load, needs: Needs) -> float:
        """What to add to `_room` for such cells, since it counts other runs by their slots alone."""
        return load.others / load.node.slots - load.share_of_others(needs)

    def _next_start(self, load: Load, needs: Needs) -> float:
        if load.unready_since is not None:
            waited = self._now - load.unready_since
            return math.inf if waited > _UNREADY_TIMEOUT else 0
        if self._room(load) + self._spare(load, needs) >= load.share(needs):
            return 0
        return min((self.remaining(load, number) for number in load.running), default=math.inf)

    def _offers(self, giver: Load, numbers: Iterable[int]) -> Iterator[tuple[float, int, Load]]:
        """Yields the cells that `giver` could give up, costliest first. A queue may be long, and few are taken."""
        ordered = sorted(numbers)
        ordered.sort(key=lambda number: self._cells[number].cost, reverse=True)
        return (
            (self._cells[number].cost, -number, giver) for number in ordered if number not in giver.pinned
        )

    def has_room(self, load: Load) -> bool:
        return self._room(load) >= 1 / load.node.slots

    def moves_to(self, taker: Load, others: Iterable[Load]) -> Iterator[int]:
        """Cells that would end sooner on `taker`, costliest first. The caller moves each as it comes."""
        room = self._room(taker) - sum(
            len(cells) * taker.share(needs) for needs, cells in taker.waiting.items()
        )
        runs_dry = self._scale is not None and self.finish(taker) * self._scale < _LOOK_AHEAD_SECONDS
        if room < 1 / taker.node.slots and not (runs_dry and taker.running):
            return
        queues = [
            (giver, numbers)
            for giver in others
            for needs, numbers in giver.waiting.items()
            if numbers and not giver.pinned >= numbers.keys() and taker.node.lanes(needs)
        ]
        offers = heapq.merge(*(self._offers(*each) for each in queues), key=lambda o: o[:2], reverse=True)
        finishes = {id(giver): self.finish(giver) for giver, _ in queues}
        mine = self.finish(taker)
        # Beyond filling its idle slots, the taker closes only part of the gap, as speeds may yet prove
        # different.
        enough = mine + (max(finishes.values(), default=0) - mine) / 4
        for cost, negated, giver in offers:
            needs = self._cells[-negated].needs
            here, there = cost / taker.node.speed, cost / giver.node.speed
            added, relieved = here * taker.share(needs), there * giver.share(needs)
            if room + self._spare(taker, needs) >= taker.share(needs):
                start = self._next_start(giver, needs)
                worth_it = here < max(finishes[id(giver)], start + there) or (start > 0 and not cost)
            elif mine >= enough and room < 1 / taker.node.slots:
                return
            else:
                worth_it = mine + here < finishes[id(giver)] - relieved and mine < enough
            if worth_it:
                yield -negated
                room -= taker.share(needs)
                mine += added
                finishes[id(giver)] -= relieved


# ---- Moving cells so that no crash can lose one
#
# Each open cell has one owner: the node where it should run. To move, it is first held where it is,
# then added at its owner, and only then dropped. So some node has it at every instant, and while the
# controller lives it can start on only one.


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


@functools.lru_cache(maxsize=4096)
def _toggled(holders: tuple[str, ...], alias: str) -> tuple[str, ...]:
    """The holders with the node added or taken out. The cache lets cells share a tuple, to keep a large run small."""
    return tuple(each for each in holders if each != alias) if alias in holders else (*holders, alias)


class CellTransfers:
    def __init__(self, open_cells: Iterable[int], takes_cells: Callable[[str], bool]) -> None:
        self.owner: dict[int, str | None] = dict.fromkeys(open_cells)
        self.copies: dict[str, dict[int, Copy]] = defaultdict(dict)
        self.to_review: dict[str, set[int]] = defaultdict(set)
        self._kept_held: list[int] = []
        """The held cells that `orders` has passed over. Finding them again would mean a search of all copies."""
        self._holders: list[tuple[str, ...]] = []
        """By cell, the nodes that have a copy."""
        self._takes_cells = takes_cells

    def assign(self, cells: Collection[int], alias: str | None) -> None:
        """Makes `alias` the cells' owner, and opens those that were closed."""
        self.owner.update(dict.fromkeys(cells, alias))
        self.review(cells)

    def close(self, cells: Collection[int]) -> None:
        for cell in cells:
            self.owner.pop(cell, None)
        self.review(cells)

    def observe(self, alias: str, copies: Mapping[int, Copy | None]) -> None:
        """Notes what the node has of these cells. `review` them once their owners are settled."""
        own, to_review, holders = self.copies[alias], self.to_review[alias], self._holders
        holders += [()] * (max(copies, default=-1) + 1 - len(holders))
        for cell, copy in copies.items():
            if (cell in own) is (copy is None):
                holders[cell] = _toggled(holders[cell], alias)
            if copy is None:
                own.pop(cell, None)
                to_review.discard(cell)  # otherwise every finished cell would wake its node's thread
            else:
                own[cell] = copy

    def _holders_of(self, cell: int) -> tuple[str, ...]:
        return self._holders[cell] if cell < len(self._holders) else ()

    def review(self, cells: Iterable[int]) -> None:
        """Marks each cell that is not simply at its owner, so that the nodes concerned get orders for it."""
        known, to_review, held = len(self._holders), self.to_review, Copy.HELD
        for cell in cells:
            owner, holders = self.owner.get(cell), self._holders[cell] if cell < known else ()
            if owner and holders == (owner,) and self.copies[owner][cell] is not held:
                to_review[owner].discard(cell)
                continue
            if owner:
                to_review[owner].add(cell)
            for alias in holders:
                to_review[alias].add(cell)

    def orders(self, alias: str, *, knows_all: bool) -> Orders:
        """What that node should do now. The state of each cell named must be observed afterwards.

        Until all nodes have said what they have, a held cell stays held, since it may have been moved already.
        """
        orders, takes_cells = Orders(), self._takes_cells(alias)
        for cell in sorted(self.to_review.pop(alias, ())):
            if self.owner.get(cell) != alias:
                if (order := self._order_to_leave(alias, cell, orders)) is not None:
                    order.append(cell)
            elif not knows_all and self.copies[alias].get(cell) is Copy.HELD:
                self._kept_held.append(cell)
            elif takes_cells and not (
                (holders := self._holders_of(cell)) and self._could_start(cell, holders)
            ):
                orders.add.append(cell)
        self.observe(
            alias, dict.fromkeys(orders.add + orders.hold + orders.drop + orders.cancel, Copy.CHANGING)
        )
        return orders

    def review_kept_holds(self) -> None:
        """Call it once all nodes have said what they have."""
        self.review(self._kept_held)
        self._kept_held.clear()

    def _could_start(self, cell: int, holders: tuple[str, ...]) -> bool:
        return any(self.copies[holder][cell] is not Copy.HELD for holder in holders)

    def _order_to_leave(self, alias: str, cell: int, orders: Orders) -> list[int] | None:
        """The list in `orders` for a cell that the node does not own, or None if it need do nothing now."""
        here = self.copies[alias].get(cell)
        if cell not in self.owner:
            return orders.cancel if here else None
        owner = self.owner[cell]
        if owner is None:
            return None
        there = self.copies[owner].get(cell)
        if here is Copy.RUNNING:
            return orders.cancel if there is Copy.RUNNING else None
        if here and there in (Copy.QUEUED, Copy.RUNNING):
            return orders.drop
        return orders.hold if here is Copy.QUEUED and self._takes_cells(owner) else None
