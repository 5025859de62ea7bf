"""Checks that the nodes could balance a sweep among themselves, by linking them as a sweep would."""

from __future__ import annotations

from ..inventory.inventory import Inventory
from ..protocol.peers.links import CloseTrialListener, OpenTrialListener
from ..transport.peer_links import LinkFinder, make_certificate
from ..transport.sessions import SessionPool
from .checks import Check


def check_peers(inventory: Inventory, sessions: SessionPool, aliases: list[str]) -> dict[str, Check]:
    """The value of a check is the way in which the others reach that node."""
    finder = LinkFinder(inventory.peers, make_certificate(), inventory.ssh.connect_timeout)
    group = finder.find(
        {alias: sessions.nodes[alias] for alias in aliases},
        sessions.each,
        lambda agent, settings: agent.call(OpenTrialListener(settings=settings)),
    )
    sessions.each(lambda agent: agent.call(CloseTrialListener()), sessions.agents.keys() & set(aliases))
    linked = {
        alias: Check("peers", "ok", routes[0][0] if routes else None)
        for alias, routes in group.routes.items()
    }
    return linked | {alias: Check("peers", "warn", "alone", why) for alias, why in group.alone.items()}
