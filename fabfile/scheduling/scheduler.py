"""All that the controller decides during a sweep over SSH, as a function of what nodes report. No I/O."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

from .cells import Cell
from .plan import Capacity, Shares, plan
from .quarantine import Quarantine
from .rebalance import Forecast, Load
from .speed_model import SpeedModel
from .transfers import CellTransfers, Copy, Orders


class Link(Enum):
    JOINING = "joining"
    UP = "up"
    SILENT = "reconnecting"
    LOST = "unreachable"


class Outcome(NamedTuple):
    """How a cell ended for good on a node."""

    alias: str
    cell: int
    ok: bool
    wall: float


@dataclass
class NodeState:
    load: Load
    awaited: bool
    """Nothing is planned before it has answered: it may have cells already, or an unknown number of slots."""
    link: Link = Link.JOINING
    link_since: float = 0.0
    ready: bool = False
    wanted: bool = True
    trouble: str | None = None
    was_up: bool = False


class Scheduler:
    def __init__(
        self,
        cells: Sequence[Cell],
        open_cells: Iterable[int],
        pace: SpeedModel,
        priced: set[str],
        grace: float,
    ) -> None:
        """`priced` are the files with a cost formula. A silent node keeps its cells for `grace` seconds."""
        self.cells = cells
        self.pace = pace
        self.seats: dict[str, NodeState] = {}
        self.custody = CellTransfers(open_cells, self._takes_cells)
        self.suspicion = Quarantine()
        self.homeless = set(self.custody.owner)
        self.reopen: Callable[[int], bool] = lambda cell: True
        """Withdraws a cell's failure, or says that the cell has passed meanwhile."""
        self._avoid: dict[int, set[str]] = {}
        self._priced = priced
        self._grace = grace
        self._must_place = True

    def seat(self, node: Capacity, now: float, *, awaited: bool = False, wanted: bool = True) -> None:
        """Adds a node, or takes note of its new size."""
        seat = self.seats.setdefault(
            node.alias, NodeState(Load(node, unready_since=now), awaited, link_since=now)
        )
        node = replace(node, speed=self.pace.speed(node.alias))
        waiting = seat.load.all_waiting()
        seat.load = replace(seat.load, node=node, waiting={}, backlog=0.0)
        seat.wanted = wanted
        for cell in waiting:
            seat.load.enqueue(cell, self.cells[cell])
        self._standing_changed(node.alias)

    def _is_candidate(self, alias: str) -> bool:
        seat = self.seats[alias]
        return seat.wanted and not seat.trouble and seat.link in (Link.UP, Link.JOINING)

    def _takes_cells(self, alias: str) -> bool:
        return self._is_candidate(alias) and self.seats[alias].ready and self.seats[alias].link is Link.UP

    def _may_run(self, cell: int, alias: str) -> bool:
        fits = self.seats[alias].load.node.lanes(self.cells[cell].needs)
        return bool(fits) and alias not in self._avoid.get(cell, ())

    def _can_move(self, cell: int, away_from: str) -> bool:
        others = (alias for alias in self.seats if alias != away_from and alias not in self.suspicion.guilty)
        return any(self._takes_cells(alias) and self._may_run(cell, alias) for alias in others)

    def _give(self, cell: int, alias: str | None) -> None:
        if owner := self.custody.owner.get(cell):
            self.seats[owner].load.dequeue(cell, self.cells[cell])
        self.custody.assign(cell, alias)
        if alias is None:
            self.homeless.add(cell)
            self._must_place = True
            return
        self.homeless.discard(cell)
        if cell not in self.seats[alias].load.running:
            self.seats[alias].load.enqueue(cell, self.cells[cell])

    def _standing_changed(self, alias: str) -> None:
        """Lets go of the cells that the node can no longer run, and looks again at those that it can."""
        seat = self.seats[alias]
        keeps = seat.wanted and not seat.trouble and seat.link is not Link.LOST
        for cell in seat.load.all_waiting():
            is_barred = alias in self.suspicion.guilty and self._can_move(cell, alias)
            if keeps and self._may_run(cell, alias) and not is_barred:
                self.custody.review(cell)
            else:
                self._give(cell, None)
        self._must_place = True

    def set_ready(self, alias: str) -> None:
        self.seats[alias].ready = True
        self.seats[alias].load.unready_since = None
        self._standing_changed(alias)

    def set_trouble(self, alias: str, trouble: str | None) -> None:
        if trouble != self.seats[alias].trouble:
            self.seats[alias].trouble = trouble
            self._standing_changed(alias)

    def disconnected(self, alias: str, now: float) -> None:
        seat = self.seats[alias]
        seat.awaited = seat.ready = False
        if seat.link is Link.UP:
            seat.link, seat.link_since, seat.load.unready_since = Link.SILENT, now, now
        elif seat.link is Link.JOINING:
            self._give_up_on(alias)

    def _give_up_on(self, alias: str) -> None:
        self.seats[alias].link = Link.LOST
        self._observe(alias, dict.fromkeys(self.custody.copies[alias]), {})
        self._standing_changed(alias)

    def finished(self, outcomes: Iterable[Outcome]) -> None:
        for alias, cell, ok, wall in outcomes:
            if owner := self.custody.owner.get(cell):
                self.seats[owner].load.dequeue(cell, self.cells[cell])
            self.homeless.discard(cell)
            self.custody.close(cell)
            config = self.cells[cell].config
            if ok:
                self.pace.add(alias, config, self.cells[cell].cost, wall, config in self._priced)
            guilty = set(self.suspicion.guilty)
            self.suspicion.note(alias, cell, ok, wall)
            for accused in (self.suspicion.guilty - guilty) & self.seats.keys():
                self._standing_changed(accused)

    def report(self, alias: str, report: Mapping[str, Any], now: float) -> None:
        """The first report of a connection names every cell that the node has, and later ones the changes."""
        seat = self.seats[alias]
        is_first = seat.link is not Link.UP
        copies: dict[int, Copy | None] = dict.fromkeys(self.custody.copies[alias] if is_first else ())
        copies |= dict.fromkeys(report["gone"])
        copies |= dict.fromkeys(report["queued"], Copy.QUEUED) | dict.fromkeys(report["held"], Copy.HELD)
        began = {cell: now - age for cell, age in report["running"]}
        if is_first:
            seat.link, seat.link_since, seat.was_up, seat.awaited = Link.UP, now, True, False
        seat.load.others = report["others"]
        self._observe(alias, copies | dict.fromkeys(began, Copy.RUNNING), began)
        if is_first:
            self._standing_changed(alias)

    def _observe(self, alias: str, copies: Mapping[int, Copy | None], began: Mapping[int, float]) -> None:
        load = self.seats[alias].load
        for cell, copy in copies.items():
            self.custody.observe(alias, cell, copy)
            was_running = load.running.pop(cell, None) is not None
            if cell not in self.custody.owner:
                continue
            owner = self.custody.owner[cell]
            if copy is Copy.RUNNING:
                load.running[cell] = began[cell]
                # Of two running copies, the one that began first goes on.
                if owner is None or self.seats[owner].load.running.get(cell, float("inf")) >= began[cell]:
                    self._give(cell, alias)
            elif (was_running and owner == alias) or (copy and owner is None):
                rivals = (
                    other for other, seat in self.seats.items() if was_running and cell in seat.load.running
                )
                stays = self._is_candidate(alias) and self._may_run(cell, alias)
                self._give(cell, next(rivals, alias if stays else None))

    def review(self, now: float) -> Shares | None:
        """Gives up on silent nodes, reruns what a bad node failed, and plans the cells that have no owner."""
        # If our own network was down, every node is silent, and they will all be back in a moment.
        ups = [seat.link_since for seat in self.seats.values() if seat.link is Link.UP]
        for alias, seat in self.seats.items():
            if seat.link is Link.SILENT and ups and now - max(seat.link_since, min(ups)) >= self._grace:
                self._give_up_on(alias)
        for cell, alias in self.suspicion.take_reruns(self._can_move):
            if cell not in self.custody.owner and self.reopen(cell):
                self._avoid.setdefault(cell, set()).add(alias)
                self._give(cell, None)
        self.pace.refit()
        for alias, seat in self.seats.items():
            seat.load.node.speed = self.pace.speed(alias)
        if not self._must_place or any(seat.awaited for seat in self.seats.values()):
            return None
        self._must_place = False
        return self._place(now)

    def _place(self, now: float) -> Shares:
        forecast = Forecast(self.cells, self.pace.seconds_per_cost, now)
        groups: dict[frozenset[str], list[int]] = {}
        for cell in sorted(self.homeless):
            groups.setdefault(frozenset(self._avoid.get(cell, ())), []).append(cell)
        placed: Shares = {}
        for avoided, cells in groups.items():
            # A node under suspicion is the last resort.
            for shunned in (avoided | self._doubted(), avoided):
                loads = [
                    s.load
                    for alias, s in self.seats.items()
                    if self._is_candidate(alias) and alias not in shunned
                ]
                nodes = [replace(load.node, busy_until=forecast.finish(load)) for load in loads]
                for alias, share in plan(self.cells, self.homeless.intersection(cells), nodes).items():
                    placed.setdefault(alias, []).extend(share)
                    for cell in share:
                        self._give(cell, alias)
        return placed

    def _doubted(self) -> set[str]:
        return self.suspicion.guilty | {alias for alias in self.seats if self.suspicion.doubts(alias)}

    def orders(self, alias: str, now: float) -> Orders:
        """What the node should do now. If it is idle, that includes taking cells from others."""
        if (
            self._takes_cells(alias)
            and alias not in self.suspicion.guilty
            and not self.suspicion.doubts(alias)
        ):
            forecast = Forecast(self.cells, self.pace.seconds_per_cost, now)
            givers = [
                s.load for other, s in self.seats.items() if other != alias and s.link is not Link.SILENT
            ]
            for cell in forecast.moves_to(self.seats[alias].load, givers):
                if self._may_run(cell, alias):
                    self._give(cell, alias)
        return self.custody.orders(alias)

    def seconds_left(self, now: float) -> float | None:
        scale = self.pace.seconds_per_cost
        loads = [seat.load for seat in self.seats.values() if seat.link is Link.UP]
        working = [load for load in loads if load.running or load.count]
        if scale is None or not working:
            return None
        forecast = Forecast(self.cells, scale, now)
        powers = [load.node.slots * load.node.speed for load in working]
        together = sum(forecast.finish(load) * power for load, power in zip(working, powers))
        longest = max(
            (forecast.remaining(load, cell) for load in working for cell in load.running), default=0
        )
        return scale * max(together / sum(powers), longest)

    @property
    def is_done(self) -> bool:
        leftovers = any(
            self.custody.copies[alias]
            for alias, s in self.seats.items()
            if s.link is Link.UP and not s.trouble
        )
        return not self.custody.owner and not leftovers

    @property
    def is_handed_over(self) -> bool:
        """Whether the nodes can go on without us."""
        is_moving = any(
            self.custody.to_review.get(alias) for alias, s in self.seats.items() if s.link is Link.UP
        )
        return (
            not is_moving
            and not self._must_place
            and all(
                owner is None or self.custody.copies[owner].get(cell) in (Copy.QUEUED, Copy.RUNNING)
                for cell, owner in self.custody.owner.items()
            )
        )

    @property
    def is_stuck(self) -> bool:
        """Whether cells are left, and no node that answers is working on any."""
        active = (s for s in self.seats.values() if s.link in (Link.UP, Link.JOINING))
        is_working = any(seat.load.running or seat.load.count or seat.awaited for seat in active)
        return bool(self.custody.owner) and not self._must_place and not is_working
