"""What peers say to each other. They name cells only by number, so no message can carry a command."""

from __future__ import annotations

from typing import Literal, TypedDict, Union

from ..sweep.queue import QueueReport

Epoch = tuple[int, int]
"""A count of take-overs, and minus the balancer's rank to break ties. The higher one is obeyed."""


class CellOrders(TypedDict):
    add: list[int]
    hold: list[int]
    drop: list[int]
    cancel: list[int]
    first: list[int]
    """Those of `add` that go ahead of costlier ones."""
    restarted: list[int]
    """Those of `add` that had begun on a node that is now lost."""
    is_first: bool
    """Whether the report must name every cell that the node has."""
    cursor: int
    """How far the balancer has heard of the endings in the node's journal."""


class NodeReport(TypedDict):
    queue: QueueReport
    ended: list[tuple[int, bool, float]]
    """Each cell that has ended for good, whether it passed, and its wall time."""
    cursor: int
    dropped: list[int]
    pinned: list[int]
    """The waiting cells that have a checkpoint here."""


class Ask(TypedDict):
    """May the sender balance?"""

    kind: Literal["ask"]
    sender: str
    rank: int


class Answer(TypedDict):
    """The reply to `Ask`, and to orders that are refused."""

    kind: Literal["answer"]
    is_free: bool
    """False while a controller or another balancer looks after the node."""
    epoch: int


class Order(TypedDict):
    kind: Literal["order"]
    sender: str
    epoch: Epoch
    orders: CellOrders
    passed: list[int]
    """More cells that have passed on the balancer's own node, for whoever takes over if it is lost."""
    begun: list[int]
    """All that run there, or wait there with a checkpoint."""


class Report(TypedDict):
    kind: Literal["report"]
    report: NodeReport


class End(TypedDict):
    """The round is over, and every peer exits."""

    kind: Literal["end"]


Message = Union[Ask, Answer, Order, Report, End]
