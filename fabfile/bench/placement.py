"""Which nodes the workers go to."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..transport.sessions import SessionPool

MAX_WORKERS = 100_000

Assignment = list[tuple[str, int]]


@dataclass(frozen=True)
class Placement:
    """Where a design's coordinator and workers run."""

    coordinator: str
    address: str
    assignment: Assignment

    @property
    def aliases(self) -> list[str]:
        return list(dict.fromkeys([self.coordinator, *(alias for alias, _ in self.assignment)]))


def fill_nodes(
    sessions: SessionPool, aliases: Sequence[str], count: int | None, per_node: int | None
) -> Assignment:
    """Fills the nodes in order, or all of them without a `count`. Too little room gives fewer workers.

    Logs in only to a node whose slots are `auto`, and only when its turn comes.
    """
    assignment: Assignment = []
    left = MAX_WORKERS + 1 if count is None else count
    for alias in aliases:
        if left:
            room = per_node or sessions.nodes[alias].slots
            if room is None:
                sessions.require(aliases if count is None else [alias])
                room = sessions.agents[alias].slots
            assignment.append((alias, min(room, left)))
            left -= assignment[-1][1]
    return assignment


def node_of_each(assignment: Assignment) -> list[str]:
    """By worker id."""
    return [alias for alias, count in assignment for _ in range(count)]


def describe(assignment: Assignment) -> str:
    return ", ".join(f"{alias} × {count}" for alias, count in assignment)
