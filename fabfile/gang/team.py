"""Logins to a set of nodes, kept open for one gang after another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..cluster.group import NodeGroup, failures, in_parallel
from ..cluster.helper import Helper
from ..cluster.inventory import SshSettings
from ..cluster.names import fold_reasons
from ..cluster.node import Node
from ..cluster.sync import Sync, prepare
from ..errors import FleetError, NodeError, UnreachableError

_ANSWER_SECONDS = 60


class Team:
    """A node serves one gang or one call at a time. Threads may work side by side on different nodes."""

    def __init__(self, nodes: Iterable[Node], ssh: SshSettings, sync: Sync | None = None) -> None:
        """Contacts no node yet. With `sync`, a node is synced at its first login."""
        self._connections = {each.node.alias: each for each in NodeGroup(nodes, ssh)}
        self.nodes: dict[str, Node] = {alias: each.node for alias, each in self._connections.items()}
        self.helpers: dict[str, Helper] = {}
        self.silence = 3 * ssh.connect_timeout
        """After this long without a word, each side takes the other for gone."""
        self._sync = sync
        self._synced: set[str] = set()

    def __enter__(self) -> Team:
        return self

    def __exit__(self, *_: object) -> None:
        for helper in list(self.helpers.values()):
            helper.channel.hang_up()
        for alias in list(self.helpers):
            self.drop(alias)

    def log_in(self, aliases: Iterable[str] | None = None) -> dict[str, str]:
        """To those, or all, that have no live login. Returns why it failed, by alias."""
        wanted = dict.fromkeys(self.nodes if aliases is None else aliases)
        return failures(dict(in_parallel([a for a in wanted if a not in self.helpers], self._log_in)))

    def require(self, aliases: Iterable[str] | None = None) -> None:
        """As `log_in`, but a failure is raised."""
        if errors := self.log_in(aliases):
            raise node_failures(errors)

    def _log_in(self, alias: str) -> None:
        helper = Helper(self._connections[alias])
        try:
            prepare(helper, None if alias in self._synced else self._sync)
        except NodeError:
            helper.close()
            raise
        self._synced.add(alias)
        self.helpers[alias] = helper

    def drop(self, alias: str, patience: float = 2) -> None:
        """Closes a login. The node's next use opens another."""
        if helper := self.helpers.pop(alias, None):
            helper.channel.close(patience)

    def call(self, alias: str, op: str, /, **args: Any) -> Any:
        if alias not in self.helpers:
            self._log_in(alias)
        try:
            return self.helpers[alias].stream(op, args, timeout=_ANSWER_SECONDS)
        except UnreachableError:
            self.drop(alias, 0)
            raise

    def free_port(self, alias: str, start: int) -> int:
        """The first free TCP port there from `start` on, and another each time."""
        try:
            return int(self.call(alias, "gang_network.free_port", start=start))
        except NodeError as error:
            raise type(error)(f"{alias}: {error}") from None


def node_failures(errors: dict[str, str]) -> FleetError:
    return NodeError("\n".join(fold_reasons(errors)))
