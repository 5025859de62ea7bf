"""The real scheduler against the real queue, under arbitrary orders of events and crashes.

Only the pool's process is left out. The test starts and ends cells in its place, through the real journal.
"""

import json
import math
import os
import random
import tempfile
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fabfile.agent.reservations import Reservation
from fabfile.agent.session import Session
from fabfile.agent.sweep import journal as journal_module
from fabfile.agent.sweep import queue
from fabfile.agent.sweep.journal import Journal, new_start
from fabfile.common import children, processes
from fabfile.common.wire import Wire
from fabfile.protocol.journal import QueuedCell
from fabfile.protocol.request import HANDLERS
from fabfile.protocol.sweep import Attach, BeginRound, Exchange
from fabfile.scheduling.plan import Capacity, Needs
from fabfile.scheduling.rebalance import Orders
from fabfile.scheduling.scheduler import CellOutcome, Link, Scheduler
from fabfile.scheduling.timing import SpeedModel
from fabfile.sweep.definition.cells import Cell

CALM = ["send", "apply", "reply", "start", "finish", "wait"] * 3
ROUGH = [*CALM, "cut", "cut late", "crash", "expire", "kill pool"]


@pytest.fixture(autouse=True, scope="module")
def no_pool_processes(tmp_path_factory):
    def register_pool(run_queue):
        folder, mark = run_queue.journal.folder, processes.new_mark()
        run_queue.session.node.pool = Reservation(
            run_queue.reservations, mark, os.getpid(), "pool", folder=folder
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FABFLEET_TMP", str(tmp_path_factory.mktemp("reservations")))
        patch.setattr(queue.RunQueue, "start_pool", register_pool)
        patch.setattr(children, "reap", lambda: False)  # this process's children are not the queue's
        patch.setattr(journal_module, "MOST_LOSSES", math.inf)
        yield


class Node:
    def __init__(self, alias, workdir, slots):
        self.slots = slots
        self.ended = []
        self.phase, self.orders, self.report, self.delivered, self.pool = "offline", None, None, [], None
        self.sent = bytearray()
        self.wire = Wire(self.read, self.sent.extend)
        about = {"alias": alias, "workdir": workdir, "python": "python3", "env": {}, "timeout": 600}
        self.session = Session(self.wire, about)
        self.session.node = self
        self.log_in()
        self.call(
            BeginRound(
                settings={
                    "round": 1,
                    "code": "code",
                    "configs": [{"retries": 0, "env": {}}],
                    "slots": slots,
                    "gpus": [],
                }
            )
        )
        self.journal = Journal(self.session.kept["queue"].journal.folder)
        """The pool's view."""

    def read(self):
        data = bytes(self.sent)
        self.sent.clear()
        return data

    def call(self, request):
        """Both ways go through JSON, as on the wire. Keeps the records that came with the reply."""
        envelope = json.loads(json.dumps(request.envelope()))
        self.wire.send({"reply": HANDLERS[envelope["op"]](self.session, **envelope["args"])})
        self.delivered = []
        while isinstance(frame := self.wire.receive(), list):
            self.delivered += frame[2]
        return frame["reply"]

    def log_in(self):
        self.log_out()
        self.call(Attach(folder="run", round=1, cursor=None, outputs={}))

    def log_out(self):
        if "queue" in self.session.kept:
            self.session.kept.pop("queue").journal.close()

    def kill_pool(self):
        if self.pool:
            self.pool.remove()
            self.pool = None

    def cells(self):
        self.journal.catch_up()
        return {*self.journal.queued, *self.journal.held, *self.journal.running}

    def close(self):
        self.log_out()
        self.kill_pool()
        self.journal.close()


def test_cells_of_an_earlier_round_are_held_again_after_a_long_setup(tmp_path):
    node = Node("a", str(tmp_path), 1)
    node.journal.catch_up()
    node.journal.append([("add", *QueuedCell(0, 1, 1.0, 1, 0, 0, {}))])
    node.log_out()
    node.call(Attach(folder="run", round=2, cursor=None, outputs={}))
    assert node.cells() == set(node.journal.held) == {0}
    node.journal.append([("release", [0])])  # as the pool does when the hold lapses
    node.call(BeginRound(settings=node.journal.rounds[1] | {"round": 2}))
    assert node.cells() == set(node.journal.held) == {0}
    node.close()


class World:
    def __init__(self, folder, costs, slots):
        self.cells = [Cell("f", n, {}, 0, str(n), cost, Needs()) for n, cost in enumerate(costs)]
        self.nodes = {f"n{at}": Node(f"n{at}", f"{folder}/{at}", count) for at, count in enumerate(slots)}
        self.now = 0.0
        self.rows = set()
        self.starts = Counter()
        self.ever_queued = set()
        self.attach(awaited=False)

    def attach(self, awaited):
        open_cells = set(range(len(self.cells))) - self.rows
        self.scheduler = Scheduler(self.cells, open_cells, SpeedModel({}), {"f"}, grace=5)
        for alias, node in self.nodes.items():
            node.phase = "offline"
            self.scheduler.set_node(Capacity(alias, node.slots), self.now, awaited=awaited)

    def step(self, kind, alias):
        node, journal = self.nodes[alias], self.nodes[alias].journal
        journal.catch_up()
        if kind == "send" and node.phase in ("offline", "idle"):
            if node.phase == "offline":
                node.log_in()
            node.orders = self.scheduler.orders(alias, self.now) if node.phase == "idle" else Orders()
            node.phase = "sent"
        elif kind == "apply" and node.phase == "sent":
            self.apply(node)
        elif kind == "reply" and node.phase == "applied":
            self.reply(alias, node)
        elif kind == "start" and node.pool and journal.heads() and len(journal.running) < node.slots:
            cell = journal.cell_at(journal.heads()[0][1]).cell
            journal.append([new_start(cell, 0)])
            self.starts[cell] += 1
        elif kind == "finish" and node.pool and journal.running:
            cell = next(iter(journal.running))
            status = "stopped" if cell in journal.cancelled else "ok"
            journal.append([("end", journal.record(cell, status, {"files": False}))])
            node.ended += [cell] * (status == "ok")
        elif kind in ("cut", "cut late"):
            if kind == "cut late" and node.phase == "sent":  # the orders arrive, but the reply does not
                self.apply(node)
            node.phase = "offline"
            self.scheduler.disconnected(alias, self.now)
        elif kind == "crash":
            self.attach(awaited=True)
        elif kind == "expire":
            journal.append([("release", list(journal.held))])
        elif kind == "kill pool":
            node.kill_pool()
        elif kind == "wait":
            self.now += 3
        self.scheduler.review(self.now)
        somewhere = set().union(*(node.cells() | set(node.ended) for node in self.nodes.values()))
        assert self.ever_queued <= somewhere, "a cell would be lost if the controller died now"
        self.ever_queued |= somewhere

    def apply(self, node):
        added = [QueuedCell(n, 1, self.cells[n].cost, 1, 0, 0, {}) for n in node.orders.add]
        node.report = node.call(Exchange(round=1, orders=vars(node.orders) | {"add": added}))
        node.phase = "applied"

    def reply(self, alias, node):
        ended = [record["cell"] for record in node.delivered if record["status"] == "ok"]
        new = [cell for cell in dict.fromkeys(ended) if cell not in self.rows]
        self.rows.update(new)
        self.scheduler.finished(
            CellOutcome(alias, cell, True, self.cells[cell].cost * (1 + cell % 3)) for cell in new
        )
        was_up = self.scheduler.nodes[alias].link is Link.UP
        self.scheduler.report(alias, node.report, self.now)
        if not was_up:
            self.scheduler.set_ready(alias)
        node.phase = "idle"

    def run_to_the_end(self, aliases):
        for _ in range(40 + 6 * len(self.cells)):
            for alias in aliases:
                for kind in ("send", "apply", "reply", "start", "finish", "wait"):
                    self.step(kind, alias)
            if self.scheduler.is_done and all(
                self.scheduler.nodes[alias].link is Link.UP for alias in aliases
            ):
                return
        raise AssertionError(f"stuck with {self.scheduler.transfers.owner}")


def worlds(test):
    shapes = given(
        costs=st.lists(st.sampled_from([0, 1, 1, 2, 10, 100]), min_size=1, max_size=25),
        slots=st.lists(st.integers(1, 3), min_size=2, max_size=4),
        seed=st.integers(0, 2**32),
    )
    return settings(max_examples=80)(shapes(test))


def shake(world, seed, kinds):
    draw = random.Random(seed)
    # The weights differ, so that some nodes fall behind and others go idle.
    weights = [draw.choice([1, 3, 10]) for _ in world.nodes]
    for _ in range(draw.randrange(600)):
        world.step(draw.choice(kinds), draw.choices(list(world.nodes), weights)[0])


def finish(world, aliases):
    try:
        world.run_to_the_end(aliases)
        assert world.rows == set(range(len(world.cells)))
        assert not any(world.nodes[alias].cells() for alias in aliases)
    finally:
        for node in world.nodes.values():
            node.close()


@worlds
def test_without_faults_every_cell_starts_exactly_once(costs, slots, seed):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, costs, slots)
        shake(world, seed, CALM)
        finish(world, list(world.nodes))
        assert world.starts == dict.fromkeys(range(len(costs)), 1)


@pytest.mark.parametrize("since", [["start"], ["start", "finish"]])
def test_a_controller_that_takes_over_during_a_move_does_not_repeat_the_cell(tmp_path, since):
    world = World(tmp_path, [1], [1, 1])
    giver, taker = world.nodes.values()
    for node, orders in [(giver, Orders(add=[0])), (giver, Orders(hold=[0])), (taker, Orders(add=[0]))]:
        node.orders = orders
        world.apply(node)
    world.attach(awaited=True)
    for kind in ("send", "apply", "reply", "start") * 3:
        world.step(kind, "n0")
    for kind in since:  # The taker goes on, but answers late.
        world.step(kind, "n1")
    finish(world, list(world.nodes))
    assert world.starts == {0: 1}


@worlds
def test_no_order_of_cuts_and_crashes_loses_a_cell(costs, slots, seed):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, costs, slots)
        shake(world, seed, ROUGH)
        finish(world, list(world.nodes))


@worlds
def test_the_others_finish_for_a_node_that_never_returns(costs, slots, seed):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, costs, slots)
        shake(world, seed, ROUGH)
        world.step("cut", "n0")
        finish(world, list(world.nodes)[1:])
