"""Runs one command on many nodes, and groups the nodes that answered alike."""

from typing import Any

from ..common.command import assignments, quote
from ..config.placeholders import Command
from ..errors import NodeError
from ..inventory.inventory import Inventory
from ..inventory.node import Node
from .connection import NodeConnection, shell_path
from .group import NodeGroup


def run_everywhere(
    inventory: Inventory, nodes: list[Node], command: Command, timeout: float | None
) -> list[dict[str, Any]]:
    def run(connection: NodeConnection) -> dict[str, Any]:
        result = connection.run(_script(connection.node, command), env=connection.node.env, timeout=timeout)
        return {"exit_code": result.exited, "output": result.stdout, "error": None}

    return [
        {"alias": alias}
        | (
            {"exit_code": None, "output": "", "error": str(answer)}
            if isinstance(answer, NodeError)
            else answer
        )
        for alias, answer in NodeGroup(nodes, inventory.ssh).each(run).items()
    ]


def _script(node: Node, command: Command) -> str:
    # Before the first sync there is no workdir, and the command runs at home.
    enter = f"cd && {{ cd -- {shell_path(node.workdir)} 2>/dev/null || :; }}; "
    if "argv" in command.spec:
        return enter + "exec " + " ".join(quote(word[0]) for word in command.spec["argv"])
    # The node's shell fills in the values, because only it knows what `~` is.
    values = {"node": quote(node.alias), "python": shell_path(node.python)}
    return f"{enter}{assignments(command.spec, values)}eval {quote(command.spec['sh'])}"


def group_alike(answers: list[dict[str, Any]]) -> dict[tuple[int, str], list[str]]:
    """Aliases by exit code and output."""
    groups: dict[tuple[int, str], list[str]] = {}
    for answer in answers:
        if answer["error"] is None:
            groups.setdefault((answer["exit_code"], answer["output"]), []).append(answer["alias"])
    return groups
