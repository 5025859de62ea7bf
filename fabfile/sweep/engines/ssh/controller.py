"""Joins the board to the nodes: a thread for each node, and this one to watch over them."""

import contextlib
import threading
import time
from typing import Any

from ....deploy.sync import Sync
from ....errors import FleetError, InputError, Say
from ....inventory.inventory import Inventory
from ....inventory.node import Node
from ....runs.speeds import learn_speeds
from ....scheduling.scheduler import Link, Outcome, Scheduler
from ....scheduling.transfers import Orders
from ....transport.group import allow_more_files
from ...code import CodeSupply
from ...outputs import Outputs
from ...store import Store
from ..base import NodeProgress, Progress, Tick
from .capacity import ASSIGNMENT, capacity, given_speeds, starting_pace, write_assignment
from .node_client import NodeClient

_TICK_SECONDS = 0.2
_PATIENCE_IN_TIMEOUTS = 30
"""How many connect timeouts it waits for a node to come back, when no other can run the cells."""


class Controller:
    def __init__(self, store: Store, inventory: Inventory, sync: Sync | None, say: Say) -> None:
        self.store = store
        self.inventory = inventory
        self.outputs = Outputs(store.run, say)
        self.code = CodeSupply(store, inventory, sync, say)
        self.attendants: dict[str, NodeClient] = {}
        self.closing = threading.Event()
        self.settling = False
        self._say = say
        self._lock = threading.Lock()
        self._news = threading.Event()
        self._crash: BaseException | None = None
        self._was_stopped = False
        self._set_aside: set[str] = set()
        self._must_write_plan = not store.run.info["nodes"] or not (store.run.path / ASSIGNMENT).exists()
        self._inventory_time = self._modified()
        header = store.header
        priced = {path for path, at in header["configs"].items() if header["recipes"][at]["has_cost"]}
        self._chosen = self._todays_nodes()
        pace = starting_pace(inventory, self._chosen)
        self.board = Scheduler(store.cells, store.open_cells(), pace, priced, inventory.ssh.connect_timeout)
        self.board.reopen = store.withdraw_failure
        verdicts = sorted(store.records.verdicts.items(), key=lambda item: item[1].offset)
        this_round = [(cell, v) for cell, v in verdicts if v.round == store.round]
        self.board.finished(Outcome(v.node, cell, v.status == "ok", v.wall) for cell, v in this_round)

    def _todays_nodes(self) -> list[Node]:
        try:
            return self.inventory.chosen(self.store.header["engine"])
        except InputError as error:
            self._say(f"{error} Going on with the nodes that the run has.")
            return [node for node in self.store.run.nodes(self.inventory) if node.enabled]

    def run(self, tick: Tick, *, detach: bool) -> dict[str, str]:
        allow_more_files()
        try:
            self._seat_nodes()
            self._watch(tick, detach)
            self.settling = not detach
        finally:
            self._close()
        if self._crash:
            raise self._crash
        if self._was_stopped:
            self.store.mark_stopped()
        settled = {alias for alias, attendant in self.attendants.items() if attendant.is_settled}
        self.store.run.update(unsettled=sorted(set(self.store.run.info["unsettled"]) - settled))
        if speeds := self.board.pace.worth_remembering():
            learn_speeds(self.inventory.project, speeds)
        return {alias: attendant.failure for alias, attendant in self.attendants.items() if attendant.failure}

    def _seat_nodes(self) -> None:
        """A node that is no longer chosen, but may still have cells or results, is drained."""
        run = self.store.run
        unsettled = set(run.info.get("unsettled", ()))
        chosen = {node.alias: run.as_used(node) for node in self._chosen}
        run.remember_nodes(chosen.values())
        run.update(unsettled=sorted(unsettled | chosen.keys()))
        nodes = {node.alias: node for node in run.nodes(self.inventory) if node.alias in unsettled} | chosen
        with self._lock:
            newcomers = [
                NodeClient(self, node) for alias, node in nodes.items() if alias not in self.attendants
            ]
            self.attendants = self.attendants | {attendant.node.alias: attendant for attendant in newcomers}
            for alias, attendant in self.attendants.items():
                if attendant.node != nodes[alias]:
                    attendant.node, attendant.retry_at = nodes[alias], 0
                awaited = alias in unsettled or attendant.node.slots is None
                size = capacity(attendant.node, attendant.cores)
                self.board.seat(size, time.monotonic(), awaited=awaited, wanted=alias in chosen)
            self._review()
        for attendant in newcomers:
            attendant.thread.start()

    def _watch(self, tick: Tick, detach: bool) -> None:
        board = self.board
        patience = _PATIENCE_IN_TIMEOUTS * self.inventory.ssh.connect_timeout
        stuck_since = None
        while not (self._crash or self._was_stopped or self.store.is_stopped):
            self._news.clear()
            now = time.monotonic()
            with self._lock:
                self._review()
                progress = self._progress(now)
                all_answered = all(attendant.has_answered for attendant in self.attendants.values())
                is_awaiting = any(seat.awaited for seat in board.seats.values())
                is_over = board.is_done or (detach and board.is_handed_over)
                stuck_since = (stuck_since or now) if board.is_stuck else None
                may_return = any(
                    s.was_up and s.wanted and s.link is not Link.UP for s in board.seats.values()
                )
            tick(progress)
            if is_over and all_answered and not is_awaiting:
                return
            if stuck_since and (detach or not may_return or now - stuck_since > patience):
                return
            self._follow_inventory()
            self._news.wait(_TICK_SECONDS / 10 if detach else _TICK_SECONDS)

    def _close(self) -> None:
        self.closing.set()
        ending = [a for a in self.attendants.values() if a.hang_up(unless_trading=self.settling)]
        for attendant in ending:
            attendant.wake.set()
        for attendant in ending:
            attendant.thread.join()

    def _modified(self) -> int | None:
        with contextlib.suppress(OSError):
            return self.inventory.path.stat().st_mtime_ns if self.inventory.path else None
        return None

    def _follow_inventory(self) -> None:
        modified = self._modified()
        if modified in (None, self._inventory_time):
            return
        self._inventory_time = modified
        try:
            inventory = Inventory(self.inventory.path)
            self._chosen = inventory.chosen(self.store.header["engine"])
        except FleetError as error:
            self._say(f"The change to hosts.yaml is passed over: {error}")
            return
        self.inventory = inventory
        with self._lock:
            self.board.pace.pin(given_speeds(self._chosen))
        if joining := [node.alias for node in self._chosen if node.alias not in self.attendants]:
            self._say(f"Joining from hosts.yaml: {', '.join(joining)}")
        self._seat_nodes()

    def _review(self) -> None:
        board = self.board
        shares = board.review(time.monotonic())
        if shares is not None and self._must_write_plan:
            self._must_write_plan = False
            write_assignment(
                self.store, [seat.load.node for seat in board.seats.values() if seat.wanted], shares
            )
        for alias in board.suspicion.guilty - self._set_aside:
            self._set_aside.add(alias)
            self._say(
                f"{alias}: set aside. It fails cells that pass on other nodes; see attempts/ for its logs."
            )
        for alias, cells in board.custody.to_review.items():
            if (
                cells
                and alias in self.attendants
                and self.attendants[alias].thread is not threading.current_thread()
            ):
                self.attendants[alias].wake.set()
        if not board.custody.owner:
            self._news.set()

    def _progress(self, now: float) -> Progress:
        nodes = []
        for alias, seat in self.board.seats.items():
            state = seat.link.value if seat.ready or seat.link is not Link.UP else "syncing"
            state = (
                "set aside"
                if alias in self._set_aside or seat.trouble
                else state
                if seat.wanted
                else "leaving"
            )
            load = seat.load
            nodes.append(
                NodeProgress(
                    alias, state, len(load.running), load.node.slots, load.count, self.attendants[alias].done
                )
            )
        return Progress(sum(node.running for node in nodes), self.board.seconds_left(now), nodes)

    # What follows is called by the attendants, each from its own thread.

    def orders(self, alias: str, wanted: bool) -> Orders:
        if not wanted:
            return Orders()
        with self._lock:
            orders = self.board.orders(alias, time.monotonic())
            self._review()
            return orders

    def seconds_queued(self, alias: str) -> float:
        with self._lock:
            load = self.board.seats[alias].load
            return load.backlog / load.node.speed * (self.board.pace.seconds_per_cost or 0)

    def node_answered(self, attendant: NodeClient) -> None:
        if attendant.failure:
            self._say(f"{attendant.node.alias}: it answers now, and joins in")
        attendant.failure = None
        with self._lock:
            seat = self.board.seats[attendant.node.alias]
            self.board.seat(capacity(attendant.node, attendant.cores), time.monotonic(), wanted=seat.wanted)

    def node_ready(self, attendant: NodeClient) -> None:
        with self._lock:
            self.board.set_ready(attendant.node.alias)
            self._set_trouble(attendant, None)

    def node_reported(
        self, attendant: NodeClient, outcomes: list[Outcome], report: dict[str, Any] | None
    ) -> None:
        alias = attendant.node.alias
        with self._lock:
            self.board.finished(outcomes)
            if report:
                self.board.report(alias, report, time.monotonic())
                self._was_stopped = self._was_stopped or report["stopped"]
                if report["trouble"] or self.board.seats[alias].ready:
                    self._set_trouble(attendant, report["trouble"])
            self._review()
            if self.board.custody.to_review.get(alias) and report and (report["held"] or report["queued"]):
                attendant.wake.set()

    def node_troubled(self, attendant: NodeClient, trouble: str) -> None:
        with self._lock:
            self._set_trouble(attendant, trouble)

    def _set_trouble(self, attendant: NodeClient, trouble: str | None) -> None:
        self._note_failure(attendant, trouble)
        self.board.set_trouble(attendant.node.alias, trouble)

    def node_failed(self, attendant: NodeClient, failure: str) -> None:
        with self._lock:
            if not self.closing.is_set() or self.settling:
                self._note_failure(attendant, failure)
            self.board.disconnected(attendant.node.alias, time.monotonic())
            attendant.has_answered = True
        self._news.set()

    def _note_failure(self, attendant: NodeClient, failure: str | None) -> None:
        if failure and failure != attendant.failure:
            self._say(f"{attendant.node.alias}: {failure}")
        attendant.failure = failure

    def crashed(self, error: BaseException) -> None:
        self._crash = self._crash or error
        self._news.set()
