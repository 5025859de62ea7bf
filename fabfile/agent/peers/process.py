"""A run's peer on one node. It waits while a controller is attached, and then balances or is balanced."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from ...common import children, locks, processes
from ...common.files import read_chunks, read_json, remove_file, write_json
from ...common.processes import allow_more_files
from ...common.wire import Wire
from ...protocol.peers import (
    FAILED,
    OK,
    OUTSIDE,
    CellOrders,
    Message,
    NodeReport,
    Roster,
    unpack_states,
)
from ...protocol.trouble import failure, node_lost
from ...scheduling.balancer import Balancer
from ...scheduling.peer import Peer
from ...scheduling.plan import PlannedCell
from ...scheduling.scheduler import Link
from ...scheduling.timing import CellTime
from ..programs import program
from ..reservations import Reservations
from ..session import Session
from ..sweep.notify import announce_end, kinds_told, note_told
from ..sweep.passed import accept_values
from ..sweep.peer_files import CELLS, OVER, PROCESS, ROSTER, STATES, LeaseWatcher, forget_round, peer_file
from ..sweep.trouble import Herald
from .copies import CheckpointCopies
from .messenger import Messenger
from .node_queue import CellList, NodeQueue
from .wake import secrets_of, without_secrets

_BETWEEN_EXCHANGES = 2.0
"""The longest pause that a controller makes between two exchanges with a node."""
_IDLE_SECONDS = 0.02
"""Events are gathered for this long, since each look at the scheduler takes time for every node."""


class PeerProcess:
    """The `Host` of scheduling/peer.py."""

    def __init__(self, folder: str, given: dict[str, Any]) -> None:
        """`given` has an `endpoint` if this peer takes the place of one that a restart has ended."""
        node, round, settings = given["node"], given["round"], given["settings"]
        self._given = given
        self._folder = folder
        self._round = round
        self._timeout = settings["timeout"]
        self._is_stopping = False
        self._roster_changed = 0
        self._lease = LeaseWatcher(folder)
        self._cells = CellList(peer_file(folder, CELLS))
        session = Session(Wire(bytes, lambda _: None), node)
        self._queue = NodeQueue(session, folder, round, self._cells)
        signals = processes.wake_on(signal.SIGTERM, signal.SIGINT, handler=self._on_signal)
        self.messenger = Messenger(node["alias"], settings, signals, given.get("endpoint"))
        self.messenger.listener.endpoint["wake"] = program("peers.wake", folder)
        self._copies = CheckpointCopies(session, folder, self.messenger.dialer)
        self.messenger.serve_copy = self._copies.serve
        self._herald = Herald(folder, round, is_balancer=True)
        self._priced: list[int] = []
        self._peer = Peer(node["alias"], self, self._timeout, time.monotonic())

    def _on_signal(self, *_: Any) -> None:
        self._is_stopping = True

    def has_controller(self) -> bool:
        if is_held := self._lease.is_held(self._timeout + _BETWEEN_EXCHANGES):
            self._queue.close()
        self._copies.is_paused = is_held
        return is_held

    def cells(self) -> tuple[Sequence[PlannedCell], bytearray]:
        states = b"".join(read_chunks(peer_file(self._folder, STATES)))
        return self._cells.for_scheduling(), unpack_states(states.decode())

    def carry_out(self, orders: CellOrders) -> NodeReport | None:
        """A cell is refused until its checkpoint has come, and the balancer offers it again."""
        if report := self._queue.exchange(orders, self._copies.awaited(orders.get("fetch", ()))):
            report["copies"] = self._copies.news(is_first=orders["is_first"])
            if self._herald.events:
                note_told(self._folder, self._round, orders.get("told", ()))
                report["told"] = sorted(kinds_told(self._folder, self._round))
        return report

    def send(self, alias: str, message: Message) -> None:
        self.messenger.send(alias, message)

    def hang_up(self, alias: str) -> None:
        self.messenger.hang_up(alias)

    def run(self) -> None:
        peer = self._peer
        # The run's folder goes if the workdir is deleted.
        while not (peer.has_ended or self._is_stopping) and os.path.exists(peer_file(self._folder, CELLS)):
            if not peer.balancer:
                self._read_roster()
            children.reap()
            due = peer.tick(time.monotonic())
            if peer.balancer:
                self._tell_of_trouble(peer.balancer)
            if not peer.has_ended:
                rest = time.monotonic() + _IDLE_SECONDS
                self.messenger.wait(due - time.monotonic(), peer)
                while peer.balancer and (left := rest - time.monotonic()) > 0:
                    self.messenger.wait(left, peer)
        if (
            peer.balancer and peer.is_round_over
        ):  # --max-failures may end it with the very report of a failure
            self._tell_of_trouble(peer.balancer)
        if peer.ended_the_round and peer.balancer and OUTSIDE not in peer.balancer.states:
            announce_end(self._folder, self._round, *_outcomes(peer.balancer))

    def _tell_of_trouble(self, balancer: Balancer) -> None:
        """It waits until every node has said what the user has heard of already."""
        nodes, now = balancer.scheduler.nodes, time.monotonic()
        if any(state.awaited for state in nodes.values()) and not self._peer.is_round_over:
            return
        failures, balancer.failures = balancer.failures, []
        if not self._herald.events:
            return
        running = (
            CellTime(c, at, now - began) for at, s in nodes.items() for c, began in s.load.running.items()
        )
        speeds = balancer.scheduler.speeds.speeds
        troubles = [failure("a cell", alias, message) for alias, message in failures]
        troubles += self._herald.overdue(balancer.passed, running, self._cells.queued, speeds, self._priced)
        if lost := [alias for alias, state in nodes.items() if state.link is Link.LOST]:
            troubles.append(node_lost(lost))
        self._herald.told |= balancer.told
        with contextlib.suppress(OSError):  # a full disk must not end the balancing
            self._herald.tell(troubles, lambda: _outcomes(balancer))

    def _read_roster(self) -> None:
        path = peer_file(self._folder, ROSTER)
        if os.path.exists(path) and (changed := os.stat(path).st_mtime_ns) != self._roster_changed:
            roster: Roster = read_json(path)
            self._roster_changed, self._timeout = changed, roster["timeout"]
            self._peer.set_roster(roster)
            self.messenger.routes = {alias: member["routes"] for alias, member in roster["members"].items()}
            self.messenger.wake = lambda alias: self.messenger.dialer.wake(
                roster["members"][alias].get("wake", ()), secrets_of(self._given)
            )
            self._copies.set_roster(roster)
            self._priced = roster["priced"]

    def close(self) -> None:
        self.messenger.close(
            is_over=self._peer.is_round_over or os.path.exists(peer_file(self._folder, OVER))
        )
        if self._peer.has_ended:  # After a shutdown's signal, another peer may start this one again.
            forget_round(self._folder)
            if not self._peer.is_round_over:  # The node is on its own now, and its pool must tell of trouble.
                remove_file(peer_file(self._folder, PROCESS))


def _outcomes(balancer: Balancer) -> tuple[set[int], set[int], set[int]]:
    """The cells that are ok or halted, those that have failed, and the halted ones."""
    ok, failed = ({cell for cell, state in enumerate(balancer.states) if state == s} for s in (OK, FAILED))
    return ok, failed, balancer.halted


def main() -> None:
    """Runs a peer. Its settings come on stdin, so that the key is in no file and on no command line."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    allow_more_files()
    processes.keep_awake()
    try:
        folder, given = sys.argv[1], json.load(sys.stdin)
    except ValueError:
        sys.exit("the login that started this peer ended before it had sent the settings")
    locks.timeout = given["settings"]["timeout"] / 2
    process = PeerProcess(folder, given)
    accept_values(Reservations(given["node"]["alias"]))  # for the pools that it starts
    try:
        if "endpoint" in given:
            with contextlib.suppress(OSError):
                print(f"{time.ctime()}: this peer was started again by another node.", flush=True)
        about = {"owner": processes.identify(os.getpid()), "endpoint": process.messenger.listener.endpoint}
        write_json(peer_file(folder, PROCESS), without_secrets(given) | about)
        process.run()
    finally:
        process.close()
    os._exit(0)  # freeing a large scheduler piece by piece would take long
