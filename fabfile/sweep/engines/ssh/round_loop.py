"""The ssh engine's main loop: it starts a thread for each node, handles their events, and decides when to leave.

The thread that calls `run` owns the scheduler and the store, so neither has a lock.
"""

import contextlib
import threading
import time
from typing import TYPE_CHECKING

from ....common.processes import allow_more_files
from ....debug import log
from ....deploy.sync import Sync
from ....errors import FleetError, InputError, Say
from ....inventory.inventory import Inventory
from ....inventory.node import Node, fold_reasons
from ....runs.speeds import learn_speeds
from ....scheduling.scheduler import Link
from ....transport.sessions import SessionPool
from ...exchange.code import CodeSupply
from ...exchange.mailbox import Mailbox
from ...source import CellSource
from ..base import Tick, steps_for
from .dispatcher import Dispatcher, SourceHasNews, SweepNode
from .node_client import ClientContext, NodeClient
from .planning import capacity, given_speeds, starting_speeds

if TYPE_CHECKING:
    from .peer_setup import PeerSetup

_TICK_SECONDS = 0.2
_TIMEOUTS_FOR_A_RETURN = 30
"""How many connect timeouts it waits for a node to come back, when no other can run the cells."""


class RoundLoop:
    def __init__(
        self, source: CellSource, inventory: Inventory, sync: Sync | None, say: Say, *, detach: bool
    ) -> None:
        self._source = source
        self._store = store = source.store
        self._inventory = inventory
        self._say = say
        self._inventory_time = inventory.modified
        self._chosen = self._todays_nodes()
        speeds = starting_speeds(inventory, self._chosen)
        self._dispatcher = Dispatcher(source, speeds, inventory.ssh.connect_timeout, say)
        self.scheduler = self._dispatcher.scheduler
        self._members = self._dispatcher.members
        self._mailbox = Mailbox(self._dispatcher.handle)
        source.call_on_news(lambda: self._mailbox.post(SourceHasNews()))
        self._sessions = SessionPool((), inventory.ssh)
        code = CodeSupply(store, inventory, sync, say)
        aliases = {*store.run.info.get("unsettled", ()), *(node.alias for node in self._chosen)}
        self._steps = steps_for(store, inventory, say, is_alone=len(aliases) == 1)
        self._context = ClientContext(
            self._mailbox,
            self._sessions,
            code,
            store.header,
            store.incoming,
            threading.Event(),
            detach,
            say,
            source.supply,
            self._steps,
        )
        self._peers: PeerSetup | None = None
        if inventory.peers and not (store.is_executor or store.needs_parent_files):  # peers move no files
            from . import peer_setup

            self._peers = peer_setup.PeerSetup(store, self._dispatcher, inventory, detach=detach)

    @property
    def inventory(self) -> Inventory:
        """The inventory, with any edits made to hosts.yaml since the controller started."""
        return self._inventory

    @property
    def is_outdated(self) -> bool:
        """Whether the loop ended because the nodes balanced without it.

        A new loop must then learn where the cells are.
        """
        return self._dispatcher.was_rebalanced

    def _todays_nodes(self) -> list[Node]:
        try:
            return self._inventory.chosen(self._store.header["engine"])
        except InputError as error:
            self._say(f"{error} Going on with the nodes that the run has.")
            return [node for node in self._store.run.nodes(self._inventory) if node.enabled]

    def run(self, tick: Tick) -> dict[str, str]:
        detach = self._context.detach
        allow_more_files()
        try:
            self._update_members()
            self._loop(tick, detach)
            if not detach and not self.is_outdated:
                self._settle()
        finally:
            self._close()
            self._name_cells_that_end()
        for line in fold_reasons(
            self._peers.alone if self._peers and detach and not self.is_outdated else {}
        ):
            self._say(f"Warning: {line}")
        run = self._store.run
        if self._dispatcher.was_stopped:
            self._store.mark_stopped()
        settled = {alias for alias, member in self._members.items() if member.is_settled}
        run.update(unsettled=sorted(set(run.info["unsettled"]) - settled))
        if speeds := self.scheduler.speeds.worth_remembering():
            learn_speeds(self._inventory.project, speeds)
        return {alias: member.failure for alias, member in self._members.items() if member.failure}

    def _update_members(self) -> None:
        """Brings the set of nodes up to date with hosts.yaml.

        A node that is no longer chosen stays a member while it may still have cells or results.
        """
        run = self._store.run
        unsettled = set(run.info.get("unsettled", ()))
        chosen = {node.alias: run.as_used(node) for node in self._chosen}
        self._context.code.vote.expect(chosen)
        run.remember_nodes(chosen.values())
        run.update(unsettled=sorted(unsettled | chosen.keys()))
        nodes = {node.alias: node for node in run.nodes(self._inventory) if node.alias in unsettled} | chosen
        has_memory = any("has_memory" in settings for settings in self._store.header["recipes"])
        # A lone cell goes to a node that other runs leave free, so each must first say how full it is.
        is_lone = self._context.detach and len(self.scheduler.transfers.owner) == 1
        for alias, node in nodes.items():
            self._sessions.add(node, self._inventory.ssh)
            if not (member := self._members.get(alias)):
                member = self._members[alias] = SweepNode(node, NodeClient(alias, self._context))
            elif member.node != node:
                member.node = node
                member.client.retry_now()
            awaited = is_lone or alias in unsettled or node.slots is None or (has_memory and not node.memory)
            size = capacity(node, member.cores, memory=member.memory)
            self.scheduler.set_node(size, time.monotonic(), awaited=awaited, wanted=alias in chosen)

    def _loop(self, tick: Tick, detach: bool) -> None:
        dispatcher, scheduler = self._dispatcher, self.scheduler
        timeout = _TIMEOUTS_FOR_A_RETURN * self._inventory.ssh.connect_timeout
        stuck_since = None
        while not (dispatcher.was_stopped or self._store.is_stopped or self.is_outdated):
            now = time.monotonic()
            dispatcher.follow_source()
            dispatcher.review()
            dispatcher.hand_back_failures()
            tick(dispatcher.progress(now))
            states = scheduler.nodes.values()
            all_answered = all(member.has_answered for member in self._members.values())
            is_over = scheduler.is_done or (detach and scheduler.is_handed_over)
            is_over = is_over and not self._source.expects_more()
            is_over = is_over and all_answered and scheduler.knows_all
            if is_over and not (detach and self._peers and not self._peers.may_leave(now)):
                return
            if self._peers:
                self._peers.review(now)
            stuck_since = (stuck_since or now) if scheduler.is_stuck else None
            may_return = any(state.was_up and state.wanted and state.link is not Link.UP for state in states)
            if stuck_since and (detach or not may_return or now - stuck_since > timeout):
                if not self._source.has_caller:
                    return
                dispatcher.give_up()
            self._follow_inventory()
            self._handle_events(_TICK_SECONDS / 10 if detach else _TICK_SECONDS)

    def _handle_events(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        self._dispatcher.has_news = False
        while not self._dispatcher.has_news and (left := deadline - time.monotonic()) > 0:
            self._mailbox.handle_next(left)

    def _settle(self) -> None:
        """Takes what the attached nodes still have to send."""
        log.debug("collecting the last results")
        if self._steps:
            self._steps.has_ended = not self._store.open_cells()
        self._context.settling.set()
        self._context.closing.set()
        ending = [member for member in self._members.values() if member.client.finish(settle=True)]
        self._context.code.vote.close()
        for member in ending:
            while not member.has_ended:
                self._mailbox.handle_next(_TICK_SECONDS)

    def _close(self) -> None:
        """Ends the nodes' threads. One that is still logging in is not awaited: it finds the mailbox closed."""
        self._context.closing.set()
        ending = [member.client for member in self._members.values() if member.client.finish(settle=False)]
        self._context.code.vote.close()
        self._mailbox.close()
        for client in ending:
            client.join()

    def _name_cells_that_end(self) -> None:
        """Tells the user of nodes whose cells end with this login, because those cannot work detached."""
        was_stopped = self._dispatcher.was_stopped or self._store.is_stopped
        if self._source.has_caller or self.is_outdated or was_stopped:
            return
        for alias, state in self.scheduler.nodes.items():
            if self._members[alias].logout_obstacle and (state.load.running or state.load.count):
                self._say(f"{alias}: its cells cannot outlive the login. watch goes on with them.")

    def _modified(self) -> int | None:
        with contextlib.suppress(OSError):
            return self._inventory.path.stat().st_mtime_ns if self._inventory.path else None
        return None

    def _follow_inventory(self) -> None:
        modified = self._modified()
        if modified in (None, self._inventory_time):
            return
        self._inventory_time = modified
        try:
            inventory = Inventory(self._inventory.path)
            self._chosen = inventory.chosen(self._store.header["engine"])
        except FleetError as error:
            self._say(f"The change to hosts.yaml is passed over: {error}")
            return
        self._inventory = inventory
        self.scheduler.speeds.pin(given_speeds(self._chosen))
        if joining := [node.alias for node in self._chosen if node.alias not in self._members]:
            self._say(f"Joining from hosts.yaml: {', '.join(joining)}")
        self._update_members()
