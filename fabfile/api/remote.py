"""Commands on the nodes, and Fabric's own connections to them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..config.placeholders import NODE_NAMES
from ..config.value import Value
from .base import ClusterBase, public
from .options import CommandLike, Options, Time

if TYPE_CHECKING:
    from ..transport.connection import NodeConnection
    from ..transport.group import NodeGroup


@dataclass(frozen=True)
class Executed:
    alias: str
    exit_code: int | None
    output: str
    error: str | None
    """Why the command did not run to its end. `exit_code` is then None."""


class RemoteMethods(ClusterBase):
    @public
    def exec(self, cmd: CommandLike, *, timeout: Time | None = None) -> list[Executed]:
        """Runs a command on every node, in its workdir."""
        from ..transport.execute import run_everywhere

        scope, options = self._scope, Options("exec", cmd=cmd, timeout=timeout)
        command, seconds = options.command(NODE_NAMES), options.optional("timeout", Value.seconds)
        return [
            Executed(**answer) for answer in run_everywhere(scope.inventory, scope.nodes, command, seconds)
        ]

    def connection(self, alias: str) -> NodeConnection:
        """A `fabric.Connection` to one node."""
        from ..transport.connection import NodeConnection

        inventory = self._scope.inventory
        return NodeConnection(inventory.find(alias, Value(alias, "connection")), inventory.ssh)

    def group(self) -> NodeGroup:
        """A `fabric.Group` of the chosen nodes."""
        from ..transport.group import NodeGroup

        return NodeGroup(self._scope.nodes, self._scope.inventory.ssh)
