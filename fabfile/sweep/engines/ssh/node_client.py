"""One thread's work for one node: log in, supply the code, then trade orders for results."""

from __future__ import annotations

import math
import threading
import time
from typing import TYPE_CHECKING, Any

from ....errors import NodeError, UnreachableError
from ....inventory.node import Node
from ....scheduling.scheduler import Outcome
from ....transport.agent_client import AgentClient
from ....transport.connection import NodeConnection
from ...collector import Collector

if TYPE_CHECKING:
    from .controller import Controller

_SHORTEST_PAUSE = 0.03
_LONGEST_PAUSE = 0.5
_REFUSED_RETRY_SECONDS = 300
"""Repeated refused logins get an address banned, and a failed setup rarely mends itself."""


class NodeClient:
    def __init__(self, dispatch: Controller, node: Node) -> None:
        self.node = node
        self.wake = threading.Event()
        self.failure: str | None = None
        self.has_answered = False
        """Whether the first login has succeeded or failed."""
        self.is_settled = False
        """Whether the node was left with nothing to run and nothing to collect."""
        self.done = 0
        self.cores: int | None = None
        self.retry_at = 0.0
        self._dispatch = dispatch
        self._agent: AgentClient | None = None
        self._is_supplying = False
        self.thread = threading.Thread(target=self._work, daemon=True)

    def hang_up(self, *, unless_trading: bool = False) -> bool:
        """Says whether the thread is about to end."""
        agent = self._agent
        if agent and (self._is_supplying or not unless_trading):
            agent.channel.close(0)
        return agent is not None

    def _work(self) -> None:
        """Nobody waits for a login that outlasts the sweep, so it must neither speak nor touch the run."""
        dispatch = self._dispatch
        pause = 0.25
        try:
            while not dispatch.closing.is_set():
                began = time.monotonic()
                try:
                    with AgentClient(NodeConnection(self.node, dispatch.inventory.ssh)) as self._agent:
                        if dispatch.closing.is_set():
                            return
                        self.has_answered = True
                        self._attend(self._agent)
                except NodeError as error:
                    if dispatch.closing.is_set() and (self._is_supplying or self._agent is None):
                        return
                    pause = 0.25 if time.monotonic() - began > 60 else min(2 * pause, 5)
                    may_pass = isinstance(error, UnreachableError) and not error.is_refusal
                    self.retry_at = time.monotonic() + (pause if may_pass else _REFUSED_RETRY_SECONDS)
                    dispatch.node_failed(self, str(error))
                self._agent = None
                while time.monotonic() < self.retry_at and not dispatch.closing.wait(0.1):
                    pass
        except BaseException as error:
            dispatch.crashed(error)

    def _attend(self, agent: AgentClient) -> None:
        dispatch, store, alias = self._dispatch, self._dispatch.store, self.node.alias
        self.cores = agent.cores
        collector = Collector(store, dispatch.outputs, alias, agent.receive)
        with store.lock:
            known = {"cursor": store.cursors.get(alias, {}).get(""), "outputs": dispatch.outputs.known(alias)}
        has_code = agent.untyped_call(
            "sweep.queue.attach", folder=store.remote_folder(alias), round=store.round, **known
        )
        dispatch.node_answered(self)
        self._exchange(agent, collector, with_orders=False)
        supply_at = 0.0
        pause = _SHORTEST_PAUSE
        while not dispatch.closing.is_set():
            if time.monotonic() >= supply_at and dispatch.board.seats[alias].wanted:
                supply_at = (
                    math.inf if self._supply(agent, has_code) else time.monotonic() + _REFUSED_RETRY_SECONDS
                )
            self.wake.clear()
            began = time.monotonic()
            had_news = self._exchange(agent, collector, with_orders=True)
            # Unhurried while nothing happens, and never busy for more than a part of the time.
            pause = _SHORTEST_PAUSE if had_news else min(_LONGEST_PAUSE, pause * 1.2)
            pause = max(pause, min(_LONGEST_PAUSE, dispatch.seconds_queued(alias) / 10))
            self.wake.wait(max(pause, min(2, time.monotonic() - began), len(dispatch.attendants) / 200))
        if dispatch.settling:
            left = agent.untyped_stream("sweep.queue.settle", {}, on_frame=collector)
            self.is_settled = not left["has_work"]

    def _supply(self, agent: AgentClient, has_code: bool) -> bool:
        dispatch, store, alias = self._dispatch, self._dispatch.store, self.node.alias
        self._is_supplying = True
        try:
            code = dispatch.code.folder(alias) if has_code else dispatch.code.supply(agent, alias)
            size = {"slots": agent.slots, "gpus": self.node.gpus}
            settings = {"round": store.round, "code": code, "configs": store.header["recipes"], **size}
            agent.untyped_call("sweep.queue.begin_round", settings=settings)
        except UnreachableError:
            raise
        except NodeError as error:
            dispatch.node_troubled(self, str(error))
            return False
        finally:
            self._is_supplying = dispatch.closing.is_set()
        dispatch.node_ready(self)
        return True

    def _exchange(self, agent: AgentClient, collector: Collector, *, with_orders: bool) -> bool:
        dispatch, store, alias = self._dispatch, self._dispatch.store, self.node.alias
        orders = dispatch.orders(alias, with_orders)
        is_trial = dispatch.board.suspicion.is_trial
        sent: dict[str, Any] = dict(vars(orders))
        sent["add"] = [store.ticket(cell, first=is_trial(cell)) for cell in orders.add]
        report = None
        try:
            report = agent.untyped_stream(
                "sweep.queue.exchange", {"round": store.round, "orders": sent}, on_frame=collector
            )
        finally:
            outcomes = [
                Outcome(alias, r["cell"], r["status"] == "ok", r.get("wall_s", 0)) for r in collector.settled
            ]
            collector.settled.clear()
            self.done += len(outcomes)
            dispatch.node_reported(self, outcomes, report)
        return any(report[state] for state in ("queued", "held", "running", "gone"))
