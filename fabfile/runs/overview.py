"""Asks every node how it is, and how far the unfinished runs are, in one login each."""

from collections.abc import Callable
from typing import Any

from ..deploy.sync import missing_python
from ..errors import NodeError, UnreachableError
from ..inventory.inventory import Inventory
from ..inventory.node import Node
from ..protocol.facts import GetFacts
from ..protocol.top import GetTop
from ..transport.agent_client import AgentClient
from ..transport.sessions import visit_once
from .handle import RunHandle
from .speeds import remembered_speeds

_FACTS = (
    "busy",
    "cores",
    "load",
    "memory_mb",
    "memory_free_mb",
    "disk_free_mb",
    "gpus",
    "devices",
    "top",
    "closed",
    "waiting",
)
_ANSWER_SECONDS = 30


def survey(
    inventory: Inventory,
    nodes: list[Node],
    handles: list[RunHandle],
    also: Callable[[AgentClient], None],
    top: bool,
    on_row: Callable[[dict[str, Any]], None],
) -> list[dict[str, Any]]:
    """`also` gets each login, so that other questions need none of their own. `on_row` gets each node as it answers."""
    unfinished = [handle for handle in handles if not handle.run.finished]

    def ask(agent: AgentClient) -> dict[str, Any]:
        facts: dict[str, Any] = {**agent.call(GetFacts(), timeout=_ANSWER_SECONDS)}
        if not facts.pop("has_python"):
            facts["error"] = missing_python(agent.python)
        if top:
            facts["top"] = agent.call(GetTop(), timeout=_ANSWER_SECONDS)
        for handle in unfinished:
            if agent.node.alias in handle.run.info["nodes"]:
                handle.probe(agent)
        also(agent)
        return facts | {"slots": agent.slots, "cores": agent.cores}

    rows: dict[str, dict[str, Any]] = {}
    by_alias, speeds = {node.alias: node for node in nodes}, remembered_speeds(inventory.project)

    def note(alias: str, answer: dict[str, Any] | NodeError) -> None:
        node = by_alias[alias]
        row = {"alias": alias, "reachable": not isinstance(answer, UnreachableError), "error": None}
        details = {"error": str(answer)} if isinstance(answer, NodeError) else answer
        speed = node.speed or speeds.get(alias)
        row |= {"slots": node.slots, "speed": speed and round(speed, 2)}
        rows[alias] = row | dict.fromkeys(_FACTS) | details
        on_row(rows[alias])

    visit_once(nodes, inventory.ssh, ask, note)
    for handle in unfinished:
        handle.probe_scheduler()
    return [rows[node.alias] for node in nodes]
