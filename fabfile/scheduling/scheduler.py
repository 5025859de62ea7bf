"""Decides which node runs which cell, from what the nodes report. It does no I/O."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

from ..protocol.sweep import QueueReport
from .plan import Capacity, PlannedCell, Shares, plan
from .quarantine import Quarantine
from .rebalance import CellTransfers, Copy, Forecast, Load, Orders
from .timing import SpeedModel


class Link(Enum):
    JOINING = "joining"
    UP = "up"
    SILENT = "reconnecting"
    LOST = "unreachable"


class CellOutcome(NamedTuple):
    """How a cell ended for good on a node."""

    alias: str
    cell: int
    ok: bool
    wall: float


@dataclass
class NodeState:
    load: Load
    awaited: bool
    """Whether planning waits for this node, which may have cells already or an unknown number of slots."""
    link: Link = Link.JOINING
    link_since: float = 0.0
    ready: bool = False
    wanted: bool = True
    trouble: str | None = None
    was_up: bool = False
    closed: str | None = None
    """Why the node starts no cell for now. It gets only cells that no other node can run."""
    outdated: Sequence[int] = ()
    """The cells that the node still runs in an earlier round, and has yet to get for this one."""


class Scheduler:
    def __init__(
        self,
        cells: Sequence[PlannedCell],
        open_cells: Iterable[int],
        speeds: SpeedModel,
        priced: set[str],
        grace: float,
    ) -> None:
        """`priced` are the files with a cost formula. A silent node keeps its cells for `grace` seconds."""
        self.cells = cells
        self.speeds = speeds
        self.nodes: dict[str, NodeState] = {}
        self.transfers = CellTransfers(open_cells, self._takes_cells)
        self.quarantine = Quarantine()
        self.unassigned = set(self.transfers.owner)
        self.reopen: Callable[[int], bool] = lambda cell: True
        """Withdraws a cell's failure, so that it can run again. Returns False if it has passed meanwhile."""
        self._avoid: dict[int, Collection[str]] = {}
        """By cell, the nodes that must not get it."""
        self.homes: dict[int, str] = {}
        """By cell, the node that has its files. It waits there, until a node with nothing to do takes it."""
        self._priced = priced
        self._grace = grace
        self._must_place = True

    def set_node(self, node: Capacity, now: float, *, awaited: bool = False, wanted: bool = True) -> None:
        """Adds a node, or takes note of its new size."""
        state = self.nodes.setdefault(
            node.alias, NodeState(Load(node, unready_since=now), awaited, link_since=now)
        )
        node = replace(node, speed=self.speeds.speed(node.alias))
        waiting = state.load.all_waiting()
        state.load = replace(state.load, node=node, waiting={}, backlog=0.0)
        state.wanted = wanted
        state.load.enqueue(waiting, self.cells)
        self._reconsider(node.alias)

    def _is_candidate(self, alias: str) -> bool:
        state = self.nodes[alias]
        return state.wanted and not state.trouble and state.link in (Link.UP, Link.JOINING)

    def _takes_cells(self, alias: str) -> bool:
        return self._is_candidate(alias) and self.nodes[alias].ready and self.nodes[alias].link is Link.UP

    def _may_run(self, cell: int, alias: str) -> bool:
        fits = self.nodes[alias].load.node.lanes(self.cells[cell].needs)
        return bool(fits) and alias not in self._avoid.get(cell, ())

    def _can_move(self, cell: int, away_from: str) -> bool:
        others = (alias for alias in self.nodes if alias != away_from and alias not in self.quarantine.faulty)
        return any(
            self._takes_cells(alias) and not self.nodes[alias].closed and self._may_run(cell, alias)
            for alias in others
        )

    def _assign(self, cells: Sequence[int], alias: str | None) -> None:
        self._dequeue(cells)
        self.transfers.assign(cells, alias)
        if alias is None:
            self.unassigned.update(cells)
            self._must_place = self._must_place or bool(cells)
        else:
            self.unassigned.difference_update(cells)
            load = self.nodes[alias].load
            load.enqueue([cell for cell in cells if cell not in load.running], self.cells)

    def _dequeue(self, cells: Iterable[int]) -> None:
        owners = self.transfers.owner
        for cell in cells:
            if owner := owners.get(cell):
                self.nodes[owner].load.dequeue(cell, self.cells[cell])

    def _reconsider(self, alias: str) -> None:
        """Takes away the cells that the node can no longer run, and reviews those that it can."""
        state = self.nodes[alias]
        keeps = state.wanted and not state.trouble and not state.closed and state.link is not Link.LOST
        is_faulty, staying, leaving = alias in self.quarantine.faulty, list[int](), list[int]()
        pinned = state.load.pinned if state.link is not Link.LOST else ()
        for needs, cells in state.load.waiting.items():
            fits = keeps and state.load.node.lanes(needs)
            for cell in cells:
                may_run = fits and alias not in self._avoid.get(cell, ())
                stays = cell in pinned or (may_run and not (is_faulty and self._can_move(cell, alias)))
                (staying if stays else leaving).append(cell)
        self.transfers.review(staying)
        self._assign(leaving, None)
        self._must_place = True

    def pin(self, alias: str, cells: Iterable[int]) -> None:
        """Keeps these waiting cells on that node, unless the node is lost."""
        for cell in cells:
            self.nodes[alias].load.pinned.add(cell)
            owner = self.transfers.owner.get(cell, alias)
            load = self.nodes[owner].load if owner else None
            if owner != alias and not (load and (cell in load.running or cell in load.pinned)):
                self._assign([cell], alias)

    def is_idle(self, alias: str) -> bool:
        """Whether the node has a free slot, and no cell that waits for it."""
        load = self.nodes[alias].load
        return self._takes_cells(alias) and not load.count and Forecast(self.cells, None, 0).has_room(load)

    def set_ready(self, alias: str) -> None:
        self.nodes[alias].ready = True
        self.nodes[alias].load.unready_since = None
        self._reconsider(alias)

    def set_trouble(self, alias: str, trouble: str | None) -> None:
        if trouble != self.nodes[alias].trouble:
            self.nodes[alias].trouble = trouble
            self._reconsider(alias)

    def disconnected(self, alias: str, now: float) -> None:
        state = self.nodes[alias]
        state.awaited = state.ready = False
        if state.link is Link.UP:
            state.link, state.link_since, state.load.unready_since = Link.SILENT, now, now
        elif state.link is Link.JOINING:
            self._mark_lost(alias)

    def _mark_lost(self, alias: str) -> None:
        self.nodes[alias].link = Link.LOST
        self._observe(alias, dict.fromkeys(self.transfers.copies[alias]), {})
        self.transfers.copies[alias].clear()  # it is empty, but only this frees its memory
        self._reconsider(alias)

    def open(self, cells: Sequence[int], avoid: Collection[str] | None = None) -> None:
        """Takes cells that were added to `cells` after the start. A node may join `avoid` until it is ready."""
        if avoid is not None:
            self._avoid.update(dict.fromkeys(cells, avoid))
        self._assign(cells, None)

    def close(self, cells: Collection[int]) -> None:
        """Takes cells out of the run. Every node that has one will be told to cancel it."""
        self._dequeue(cells)
        self.unassigned.difference_update(cells)
        self.transfers.close(cells)

    def finished(self, outcomes: Iterable[CellOutcome]) -> None:
        faulty, closed = set(self.quarantine.faulty), []
        for alias, cell, ok, wall in outcomes:
            closed.append(cell)
            if ok and wall:
                planned = self.cells[cell]
                self.speeds.add(alias, planned.config, planned.cost, wall, planned.config in self._priced)
            self.quarantine.note(alias, cell, ok, wall)
        self.close(closed)
        for suspect in (self.quarantine.faulty - faulty) & self.nodes.keys():
            self._reconsider(suspect)

    def report(self, alias: str, report: QueueReport, now: float) -> None:
        state = self.nodes[alias]
        is_first = state.link is not Link.UP
        copies: dict[int, Copy | None] = dict.fromkeys(self.transfers.copies[alias] if is_first else ())
        copies |= dict.fromkeys(report["gone"])
        copies |= dict.fromkeys(report["queued"], Copy.QUEUED)
        copies |= dict.fromkeys(report["held"], Copy.HELD)
        began = {cell: now - age for cell, age in report["running"]}
        if is_first:
            state.link, state.link_since, state.was_up, state.awaited = Link.UP, now, True, False
        has_closed, state.closed = report["closed"] and not state.closed, report["closed"]
        state.outdated = report["outdated"]
        state.load.others = state.load.node.slots if state.closed else report["others"]
        state.load.others_gpus = report.get("others_gpus", 0)
        copies |= dict.fromkeys(began, Copy.RUNNING)
        self._observe(alias, copies, began)
        if is_first or has_closed:
            self._reconsider(alias)

    def _observe(self, alias: str, copies: Mapping[int, Copy | None], began: Mapping[int, float]) -> None:
        load = self.nodes[alias].load
        self.transfers.observe(alias, copies)
        owners = self.transfers.owner
        for cell, copy in copies.items():
            was_running = load.running.pop(cell, None) is not None
            if cell not in owners:
                continue
            owner = owners[cell]
            if cell in began:
                load.running[cell] = began[cell]
                # Of two running copies, the one that began first goes on.
                if owner is None or self.nodes[owner].load.running.get(cell, float("inf")) >= began[cell]:
                    self._assign([cell], alias)
            elif (was_running and owner == alias) or (copy and owner is None):
                also_running = (
                    other for other, state in self.nodes.items() if was_running and cell in state.load.running
                )
                stays = self._is_candidate(alias) and self._may_run(cell, alias)
                self._assign([cell], next(also_running, alias if stays else None))
        self.transfers.review(copies)

    def review(self, now: float) -> Shares | None:
        """Gives up on silent nodes, reruns what a bad node failed, and plans the cells that have no owner."""
        # If our own network was down, every node is silent, and they will all be back in a moment.
        ups = [state.link_since for state in self.nodes.values() if state.link is Link.UP]
        for alias, state in self.nodes.items():
            if state.link is Link.SILENT and ups and now - max(state.link_since, min(ups)) >= self._grace:
                self._mark_lost(alias)
        for cell, alias in self.quarantine.take_reruns(self._can_move):
            if cell not in self.transfers.owner and self.reopen(cell):
                self._avoid[cell] = {*self._avoid.get(cell, ()), alias}
                self._assign([cell], None)
        self.speeds.refit()
        for alias, state in self.nodes.items():
            state.load.node.speed = self.speeds.speed(alias)
        if not self._must_place or not self.knows_all:
            return None
        self._must_place = False
        self.transfers.review_kept_holds()
        return self._place(now)

    def _place(self, now: float) -> Shares:
        forecast = Forecast(self.cells, self.speeds.seconds_per_cost, now)
        groups: dict[frozenset[str], list[int]] = {}
        placed: Shares = {}
        closed = {alias for alias, state in self.nodes.items() if state.closed}
        welcoming = set(filter(self._is_candidate, self.nodes)) - closed - self._suspects()
        for cell in sorted(self.unassigned):
            if (home := self.homes.get(cell)) in welcoming and home and self._may_run(cell, home):
                placed.setdefault(home, []).append(cell)
                self._assign([cell], home)
            else:
                groups.setdefault(frozenset(self._avoid.get(cell, ())), []).append(cell)
        for avoided, cells in groups.items():
            # A suspect node is a last resort, and a closed one the very last.
            for excluded in (avoided | closed | self._suspects(), avoided | closed, avoided):
                loads = [
                    s.load
                    for alias, s in self.nodes.items()
                    if self._is_candidate(alias) and alias not in excluded
                ]
                nodes = [
                    replace(load.node, busy_until=forecast.finish(load) + self._wait_on(load))
                    for load in loads
                ]
                for alias, share in plan(
                    self.cells, filter(self.unassigned.__contains__, cells), nodes
                ).items():
                    placed.setdefault(alias, []).extend(share)
                    self._assign(share, alias)
        return placed

    def _wait_on(self, load: Load) -> float:
        """Keeps a lone cell off a node that other runs fill. Nobody knows when they end, so the wait counts as long."""
        if len(self.transfers.owner) != 1:
            return 0
        cell = self.cells[next(iter(self.transfers.owner))]
        return 1e3 * cell.cost * max(0, load.share_of_others(cell.needs) + load.share(cell.needs) - 1)

    def settle_failures(self, recent: set[str]) -> set[int]:
        """Returns the failed cells that may yet run on another node, and makes all other failures final.

        An executor needs this, because a future takes only one answer. `recent` are the nodes whose last
        failure was only moments ago.
        """
        suspects = self._suspects()
        trusted = {alias for alias in self.nodes if self._is_candidate(alias) and alias not in suspects}
        doubted: set[int] = set()
        for alias in self.nodes:
            cells = self.quarantine.streak_of(alias)
            others = [
                self.nodes[each] for each in trusted - {alias} if cells and self._may_run(cells[-1], each)
            ]
            if alias in suspects:  # its trial needs a success elsewhere, which only a busy node will bring
                is_in_doubt = any((s.load.running or s.load.count) and not s.closed for s in others)
            else:
                is_in_doubt = bool(others and self.transfers.owner) and alias in recent
            doubted.update(cells) if is_in_doubt else self.quarantine.let_stand(alias)
        return doubted

    def _suspects(self) -> set[str]:
        return self.quarantine.faulty | {alias for alias in self.nodes if self.quarantine.is_suspect(alias)}

    def orders(self, alias: str, now: float) -> Orders:
        """What the node should do now. If it is idle, that includes taking cells from others."""
        if (
            self._takes_cells(alias)
            and not self.nodes[alias].closed
            and alias not in self.quarantine.faulty
            and not self.quarantine.is_suspect(alias)
        ):
            forecast = Forecast(self.cells, self.speeds.seconds_per_cost, now)
            givers = (
                s.load for other, s in self.nodes.items() if other != alias and s.link is not Link.SILENT
            )
            for cell in forecast.moves_to(self.nodes[alias].load, givers):
                if self._may_run(cell, alias):
                    self._assign([cell], alias)
        orders = self.transfers.orders(alias, knows_all=self.knows_all)
        if self._takes_cells(alias):
            orders.add += self._to_renew(alias)
        return orders

    def _to_renew(self, alias: str) -> list[int]:
        state = self.nodes[alias]
        own = (cell for cell in state.outdated if self.transfers.owner.get(cell) == alias)
        return [cell for cell in own if cell in state.load.running] if self._is_candidate(alias) else []

    def seconds_left(self, now: float) -> float | None:
        scale = self.speeds.seconds_per_cost
        loads = [state.load for state in self.nodes.values() if state.link is Link.UP]
        working = [load for load in loads if load.running or load.count]
        if (
            scale is None
            or not working
            or any(state.closed and state.load.count for state in self.nodes.values())
        ):
            return None
        forecast = Forecast(self.cells, scale, now)
        powers = [load.node.slots * load.node.speed for load in working]
        together = sum(forecast.finish(load) * power for load, power in zip(working, powers))
        longest = max(
            (forecast.remaining(load, cell) for load in working for cell in load.running), default=0
        )
        return scale * max(together / sum(powers), longest)

    @property
    def knows_all(self) -> bool:
        """Whether every awaited node has answered, or has been given up."""
        return not any(state.awaited for state in self.nodes.values())

    @property
    def is_done(self) -> bool:
        leftovers = any(
            self.transfers.copies[alias]
            for alias, s in self.nodes.items()
            if s.link is Link.UP and not s.trouble
        )
        return not self.transfers.owner and not leftovers

    @property
    def is_handed_over(self) -> bool:
        """Whether the nodes can go on without us."""
        is_moving = any(
            self.transfers.to_review.get(alias) or self._to_renew(alias)
            for alias, s in self.nodes.items()
            if s.link is Link.UP
        )
        return (
            not is_moving
            and not self._must_place
            and all(
                owner is None or self.transfers.copies[owner].get(cell) in (Copy.QUEUED, Copy.RUNNING)
                for cell, owner in self.transfers.owner.items()
            )
        )

    @property
    def is_stuck(self) -> bool:
        """Whether cells are left, and no node that answers is working on any."""
        active = (s for s in self.nodes.values() if s.link in (Link.UP, Link.JOINING))
        is_working = any(state.load.running or state.load.count or state.awaited for state in active)
        return bool(self.transfers.owner) and not self._must_place and not is_working
