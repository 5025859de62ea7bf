"""The outcome of a search for bad nodes."""

from dataclasses import dataclass, field
from typing import Literal

from .evidence import Subset

Verdict = Literal["healthy", "nodes", "combination", "scale", "command", "flaky", "inconclusive"]


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    suspects: Subset = ()
    healthy: Subset = ()
    """Exactly these nodes have passed a trial together."""
    bad_nodes: dict[str, int] = field(default_factory=dict)
    """For each, the size from which a set fails if it holds that node: 1 is alone, 2 with any partner."""
    failing_sets: tuple[Subset, ...] = ()
    size_limit: int | None = None
    """The size from which any set fails."""
    flaky_sets: tuple[Subset, ...] = ()
    largest_passing: Subset = ()
    needs_peers: bool = False
    """The command fails on a good node alone, so single nodes were judged in company."""
    unexplained: tuple[Subset, ...] = ()
    """These fail too, and the search stopped before it found out why."""
    contradicting: tuple[Subset, ...] = ()
    """The outcomes of these fit no bad node, link or size limit, so nothing is blamed."""

    def predicts_failure(self, nodes: frozenset[str]) -> bool:
        """Whether a trial of these nodes must fail, if the causes that were found are real and steady."""
        size = len(nodes)
        return (
            any(node in nodes and size >= from_size for node, from_size in self.bad_nodes.items())
            or any(map(nodes.issuperset, self.failing_sets))
            or (self.size_limit is not None and size >= self.size_limit)
            or (self.needs_peers and size == 1)
        )
