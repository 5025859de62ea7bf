"""Drives the scheduler on a node, from its peers' reports. It does no I/O.

Results stay where they were made until a controller collects them. So the balancer remembers where each lies, and
runs a cell again if that node is lost.
"""

from __future__ import annotations

import math
from array import array
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..protocol.peers import FAILED, OK, OPEN, OUTSIDE, UNWANTED, CellOrders, NodeReport, Roster
from .halving import Scores
from .plan import Capacity, PlannedCell
from .scheduler import CellOutcome, Link, Scheduler
from .timing import CellTime, SpeedModel

_MOST_SAMPLES = 1000
_TIMEOUTS_FOR_A_RETURN = 30
"""How many timeouts the balancer waits for a lost node, when no other can run the cells that are left."""


class LastWords(NamedTuple):
    """The cells that an earlier balancer reported as passed, or as begun, on its own node."""

    passed: array[int]
    begun: Sequence[int]


@dataclass
class _Node:
    number: int
    """Counts from 1, and stands for the node in `_result_on`."""
    cursor: int = 0
    has_results: bool = False
    begun: set[int] = field(default_factory=set)


class Balancer:
    def __init__(
        self,
        cells: Sequence[PlannedCell],
        states: bytearray,
        roster: Roster,
        last_words: Mapping[str, LastWords],
        now: float,
    ) -> None:
        """`states` are the cells' states as the controller last knew them. A cell's `config` is its file's number."""
        self.states = states
        self._patience = _TIMEOUTS_FOR_A_RETURN * roster["timeout"]
        self._nodes = {alias: _Node(number) for number, alias in enumerate(roster["members"], 1)}
        self._result_on = array("H", bytes(2 * len(states)))
        """For each cell, the node that has its result. It is 0 if none has, or if the controller has it."""
        self._restarted: set[int] = set()
        self._copies: dict[int, dict[str, float]] = {}
        """By cell and node, the seconds of work in that node's copy of the cell's checkpoint."""
        self.halted: set[int] = set()
        self._scores = Scores()
        self.told: set[str] = set()
        """The kinds of trouble that the user has heard of, from any machine."""
        self.failures: list[tuple[str, str]] = []
        """The nodes and messages of failed cells. Whoever tells the user takes them out."""
        self.passed: deque[CellTime] = deque(maxlen=_MOST_SAMPLES)
        """The latest cells that were ok, which show how long cells usually take."""
        self._idle: set[str] = set()
        """The nodes that have found nothing to take since the last review."""
        self._knows_all = False
        """Whether every node has reported or is lost. The cells that no node has are opened then."""
        self._stuck_since: float | None = None
        self._passed_elsewhere: list[CellOutcome] = []
        for alias in last_words.keys() & self._nodes.keys():
            self._nodes[alias].begun = set(last_words[alias].begun)
            for cell in last_words[alias].passed:
                self._note_result(alias, cell, True)
        speeds = SpeedModel(roster["speeds"])
        speeds.pin(roster["given_speeds"])
        # A cell is opened when a node reports it, which takes far less memory than opening all at once.
        self.scheduler = Scheduler(cells, (), speeds, set(map(str, roster["priced"])), roster["timeout"])
        self.scheduler.reopen = self._reopen
        for alias, member in roster["members"].items():
            size: dict[str, Any] = {
                **member["size"],
                "alias": alias,
                "tags": frozenset(member["size"]["tags"]),
            }
            self.scheduler.set_node(Capacity(**size), now, awaited=True)

    def orders(self, alias: str, now: float) -> CellOrders:
        orders = self.scheduler.orders(alias, now)
        if self.scheduler.is_idle(alias):
            self._idle.add(alias)
        if self.scheduler.nodes[alias].link is not Link.UP:
            self._scores.start_over(alias)
        return CellOrders(
            scores=self._scores.news_for(alias),
            add=orders.add,
            hold=orders.hold,
            drop=orders.drop,
            cancel=orders.cancel,
            first=list(filter(self.scheduler.quarantine.is_trial, orders.add)),
            restarted=list(self._restarted.intersection(orders.add)),
            is_first=self.scheduler.nodes[alias].link is not Link.UP,
            cursor=self._nodes[alias].cursor,
            fetch=[best for cell in orders.add if cell in self._copies and (best := self._best_copy(cell))],
            told=sorted(self.told),
        )

    def _best_copy(self, cell: int) -> tuple[int, str, float] | None:
        """The copy with the most work, among those on nodes that are not lost."""
        nodes = self.scheduler.nodes
        copies = [(work, at) for at, work in self._copies[cell].items() if nodes[at].link is not Link.LOST]
        return (cell, max(copies)[1], max(copies)[0]) if copies else None

    def report(self, alias: str, report: NodeReport, now: float) -> None:
        scheduler, node, queue = self.scheduler, self._nodes[alias], report["queue"]
        for cell, work in report.get("copies", ()):
            self._copies.setdefault(cell, {})[alias] = work
        self._scores.add(queue.get("scores", ()))
        self.halted.update(report.get("halted", ()))
        self.told.update(report.get("told", ()))
        self.failures += [(alias, message) for message in report.get("failures", ())]
        for cell in report["dropped"]:
            if self.states[cell] != OK:
                self.states[cell] = UNWANTED
            self._result_on[cell] = 0
            scheduler.close([cell])
        scheduler.finished(self._outcomes(alias, report["ended"]))
        node.cursor = report["cursor"]
        running = [cell for cell, _ in queue["running"]]
        for cell in (*queue["queued"], *queue["held"], *running):
            # A cell that is OUTSIDE has moved here since the controller last gave the states.
            if self.states[cell] in (OPEN, OUTSIDE) and cell not in scheduler.transfers.owner:
                self.states[cell] = OPEN
                scheduler.open([cell])
        node.begun.update(running, report["pinned"])
        node.begun.difference_update(queue["gone"])
        scheduler.report(alias, queue, now)
        scheduler.pin(alias, report["pinned"])
        scheduler.set_trouble(alias, queue["trouble"])
        if not scheduler.nodes[alias].ready:
            scheduler.set_ready(alias)

    def begun_on(self, alias: str) -> list[int]:
        return list(self._nodes[alias].begun)

    def _outcomes(self, alias: str, ended: Iterable[tuple[int, bool, float]]) -> Iterable[CellOutcome]:
        for cell, ok, wall in ended:
            self._note_result(alias, cell, ok)
            self.passed.extend([CellTime(cell, alias, wall)] if ok and wall else [])
            yield CellOutcome(alias, cell, ok, wall)

    def _note_result(self, alias: str, cell: int, ok: bool) -> None:
        state, is_uncollected = self.states[cell], self._result_on[cell] != 0
        is_better = state in (OPEN, OUTSIDE) or (state == FAILED and ok)
        if is_better or (is_uncollected and (ok or state == FAILED)):
            self.states[cell] = OK if ok else FAILED
            self._result_on[cell] = self._nodes[alias].number
            self._nodes[alias].has_results = True

    def _reopen(self, cell: int) -> bool:
        if self.states[cell] == OK and self.scheduler.quarantine.is_trial(cell):
            self._passed_elsewhere.append(
                CellOutcome("", cell, True, 0)
            )  # A trial of a cell that has passed already needs no second run.
        if self.states[cell] != FAILED:
            return False
        self.states[cell], self._result_on[cell] = OPEN, 0
        return True

    def review(self, now: float) -> None:
        scheduler = self.scheduler
        if not self._knows_all and scheduler.knows_all:
            self._knows_all = True
            for cell, state in enumerate(self.states):
                if state == OPEN and cell not in scheduler.transfers.owner:
                    scheduler.open([cell])
        scheduler.review(now)
        scheduler.finished(self._passed_elsewhere)
        lost = [alias for alias, state in scheduler.nodes.items() if state.link is Link.LOST]
        for alias in lost:
            self._restarted |= self._nodes[alias].begun
            self._nodes[alias].begun = set()
        stranding = [alias for alias in lost if self._nodes[alias].has_results]
        if (
            stranding
            and self._knows_all
            and (not scheduler.transfers.owner or any(map(scheduler.is_idle, self._idle)))
        ):
            self._run_again(stranding)
            scheduler.review(now)
        self._passed_elsewhere, self._idle = [], set()
        self._stuck_since = min(now, self._stuck_since or math.inf) if scheduler.is_stuck else None

    def _run_again(self, aliases: list[str]) -> None:
        numbers = set()
        for node in (self._nodes[alias] for alias in aliases):
            numbers.add(node.number)
            node.has_results, node.cursor = False, 0  # If the node returns, it reports its results again.
        for cell, number in enumerate(self._result_on):
            if number in numbers:
                self.states[cell], self._result_on[cell] = OPEN, 0
                self.scheduler.open([cell])

    def is_over(self, now: float) -> bool:
        """Whether every result lies on a node that answers, or nothing more can be done."""
        if self._stuck_since is not None:
            return now - self._stuck_since > self._patience
        return (
            self._knows_all
            and self.scheduler.is_done
            and all(
                state.link is Link.UP or (state.link is Link.LOST and not self._nodes[alias].has_results)
                for alias, state in self.scheduler.nodes.items()
            )
        )

    def seconds_queued(self, alias: str) -> float:
        load = self.scheduler.nodes[alias].load
        return load.backlog / load.node.speed * (self.scheduler.speeds.seconds_per_cost or 0)
