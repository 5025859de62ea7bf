"""Asks every node how it is, and how far the unfinished runs are, in one login each."""

from typing import Any

from ..cluster.group import NodeGroup
from ..cluster.helper import Helper
from ..cluster.inventory import Inventory
from ..cluster.node import Node
from ..cluster.sync import missing_python
from ..errors import NodeError, UnreachableError
from .handle import RunHandle

_FACTS = ("busy", "cores", "load", "memory_mb", "memory_free_mb", "disk_free_mb", "gpus")
_ANSWER_SECONDS = 30


def survey(inventory: Inventory, nodes: list[Node], handles: list[RunHandle]) -> list[dict[str, Any]]:
    unfinished = [handle for handle in handles if not handle.run.finished]

    def ask(helper: Helper) -> dict[str, Any]:
        facts: dict[str, Any] = helper.stream("facts.report", {}, timeout=_ANSWER_SECONDS)
        if not facts.pop("has_python"):
            facts["error"] = missing_python(helper.python)
        for handle in unfinished:
            if helper.node.alias in handle.run.info["nodes"]:
                handle.probe(helper)
        return facts | {"slots": helper.slots, "cores": helper.cores}

    answers = NodeGroup(nodes, inventory.ssh).with_helpers(ask)
    for handle in unfinished:
        handle.probe_scheduler()
    rows = []
    for node in nodes:
        answer = answers[node.alias]
        row = {"alias": node.alias, "reachable": not isinstance(answer, UnreachableError), "error": None}
        details = {"error": str(answer)} if isinstance(answer, NodeError) else answer
        rows.append(row | {"slots": node.slots} | dict.fromkeys(_FACTS) | details)
    return rows
