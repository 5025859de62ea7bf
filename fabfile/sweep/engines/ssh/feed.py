"""What the controller asks of a source that adds cells while the run goes on."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ....protocol.sweep.queue import QueueOrders
    from ....transport.agent_client import AgentClient
    from ...mailbox import Event, Mailbox


class Feed(Protocol):
    # On the controller's thread:

    def begin(self, coordinator: Any, mailbox: Mailbox) -> None:
        """It gets the Coordinator, whose module imports this one."""

    def handle(self, event: Event[Any]) -> object:
        """Gets every event in the coordinator's place, and passes on those that are not its own."""

    def is_open(self) -> bool:
        """Whether the controller must stay although no cell is left."""

    def give_up(self) -> None:
        """No node can run the cells that are left."""

    # On a node's thread:

    def prepare(self, agent: AgentClient) -> None:
        """Follows the supply of the code. A NodeError sets the node aside."""

    def send_ahead(self, agent: AgentClient, orders: QueueOrders) -> None:
        """Comes before each exchange."""

    def longest_pause(self) -> float:
        """How long a node with little to do may go without an exchange."""

    def leave(self, agent: AgentClient) -> None:
        """Comes before the last results are collected."""
