"""The rebalancer against nodes that run the real journal, under arbitrary orders of events and crashes."""

import random
import tempfile
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from fabfile.agent.sweep.journal import Journal, new_start
from fabfile.scheduling.cells import Needs
from fabfile.scheduling.plan import Capacity
from fabfile.scheduling.scheduler import Link, Outcome, Scheduler
from fabfile.scheduling.speed_model import SpeedModel
from fabfile.scheduling.transfers import Orders
from fabfile.sweep.cells import Cell

CALM = ["send", "apply", "reply", "start", "finish", "wait"] * 3
ROUGH = [*CALM, "cut", "cut late", "crash", "expire", "kill pool"]


class FakeNode:
    def __init__(self, folder, slots):
        self.journal = Journal(folder)
        self.journal.append([["round", {"round": 1, "configs": [{"retries": 0}]}]])
        self.slots = slots
        self.ended = []
        self.phase, self.orders, self.report, self.delivered = "offline", None, None, 0

    def cells(self):
        return {*self.journal.queued, *self.journal.held, *self.journal.running}


class World:
    def __init__(self, folder, costs, slots):
        self.cells = [Cell("f", n, {}, 0, str(n), cost, Needs()) for n, cost in enumerate(costs)]
        self.nodes = {
            f"n{at}": FakeNode(tempfile.mkdtemp(dir=folder), count) for at, count in enumerate(slots)
        }
        self.now = 0.0
        self.rows = set()
        self.starts = Counter()
        self.ever_queued = set()
        self.attach(awaited=False)

    def attach(self, awaited):
        open_cells = set(range(len(self.cells))) - self.rows
        self.board = Scheduler(self.cells, open_cells, SpeedModel({}), {"f"}, grace=5)
        for alias, node in self.nodes.items():
            node.phase = "offline"
            self.board.seat(Capacity(alias, node.slots), self.now, awaited=awaited)

    def step(self, kind, alias):
        node, journal = self.nodes[alias], self.nodes[alias].journal
        if kind == "send" and node.phase in ("offline", "idle"):
            if node.phase == "offline":
                journal.touched, node.delivered = node.cells(), 0
            node.orders = self.board.orders(alias, self.now) if node.phase == "idle" else Orders()
            node.phase = "sent"
        elif kind == "apply" and node.phase == "sent":
            self.apply(node)
        elif kind == "reply" and node.phase == "applied":
            self.reply(alias, node)
        elif kind == "start" and journal.heads() and len(journal.running) < node.slots:
            cell = journal.ticket(journal.heads()[0][1]).cell
            journal.append([new_start(cell, 0)])
            self.starts[cell] += 1
        elif kind == "finish" and journal.running:
            cell = next(iter(journal.running))
            status = "stopped" if cell in journal.cancelled else "ok"
            journal.append([["end", journal.record(cell, status)]])
            node.ended += [cell] * (status == "ok")
        elif kind in ("cut", "cut late"):
            if kind == "cut late" and node.phase == "sent":  # the orders arrive, but the reply does not
                self.apply(node)
            node.phase = "offline"
            self.board.disconnected(alias, self.now)
        elif kind == "crash":
            self.attach(awaited=True)
        elif kind == "expire":
            journal.append([["release", list(journal.held)]])
        elif kind == "kill pool":
            journal.setbacks.clear()
            journal.lose_running("killed")
        elif kind == "wait":
            self.now += 3
        self.board.review(self.now)
        somewhere = set().union(*(node.cells() | set(node.ended) for node in self.nodes.values()))
        assert self.ever_queued <= somewhere, "a cell would be lost if the controller died now"
        self.ever_queued |= somewhere

    def apply(self, node):
        journal, orders = node.journal, node.orders
        tickets = [
            ["add", n, 1, self.cells[n].cost, 1, 0, 0, {}] for n in orders.add if n not in journal.running
        ]
        journal.append([["drop", orders.drop], ["cancel", orders.cancel], ["hold", orders.hold, 0], *tickets])
        touched, journal.touched = journal.touched | set(orders.add), set()
        node.report = {
            "queued": [n for n in touched if n in journal.queued],
            "held": [n for n in touched if n in journal.held],
            "running": [[n, 1.0] for n in touched if n in journal.running],
            "gone": list(touched - node.cells()),
            "others": 0,
            "ended": node.ended[node.delivered :],
        }
        node.phase, node.delivered = "applied", len(node.ended)

    def reply(self, alias, node):
        new = [cell for cell in dict.fromkeys(node.report["ended"]) if cell not in self.rows]
        self.rows.update(new)
        self.board.finished(
            Outcome(alias, cell, True, self.cells[cell].cost * (1 + cell % 3)) for cell in new
        )
        was_up = self.board.seats[alias].link is Link.UP
        self.board.report(alias, node.report, self.now)
        if not was_up:
            self.board.set_ready(alias)
        node.phase = "idle"

    def run_to_the_end(self, aliases):
        for _ in range(40 + 6 * len(self.cells)):
            for alias in aliases:
                for kind in ("send", "apply", "reply", "start", "finish", "wait"):
                    self.step(kind, alias)
            if self.board.is_done and all(self.board.seats[alias].link is Link.UP for alias in aliases):
                return
        raise AssertionError(f"stuck with {self.board.custody.owner}")


def worlds(test):
    shapes = given(
        costs=st.lists(st.sampled_from([0, 1, 1, 2, 10, 100]), min_size=1, max_size=25),
        slots=st.lists(st.integers(1, 3), min_size=2, max_size=4),
        seed=st.integers(0, 2**32),
    )
    return settings(max_examples=150)(shapes(test))


def shake(world, seed, kinds):
    draw = random.Random(seed)
    # Unequal paces, so that some nodes fall behind and others go idle.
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
            node.journal.close()


@worlds
def test_without_faults_every_cell_starts_exactly_once(costs, slots, seed):
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder, costs, slots)
        shake(world, seed, CALM)
        finish(world, list(world.nodes))
        assert world.starts == dict.fromkeys(range(len(costs)), 1)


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
