"""Getting files to and from the nodes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .base import ClusterBase, public

if TYPE_CHECKING:
    from ..deploy.sync import SyncReport


@dataclass(frozen=True)
class Synced:
    nodes: dict[str, SyncReport]
    """By alias. A node that failed has an empty report."""
    node_errors: dict[str, str]
    left_out: list[str]


class FileMethods(ClusterBase):
    @public
    def sync(self, *, force: bool = False) -> Synced:
        """Mirrors the project to the nodes, and runs `project.setup` where it is due, or with `force` everywhere."""
        from ..deploy.sync import Sync, SyncReport
        from ..transport.group import failures, successes
        from ..transport.sessions import visit_once

        scope, nodes = self._scope, self._scope.nodes
        job = Sync(scope.inventory, scope.say, force=force, say_left_out=False)
        outcomes = visit_once(nodes, scope.inventory.ssh, job.apply)
        reports = {alias: SyncReport() for alias in outcomes} | successes(outcomes)
        return Synced(reports, failures(outcomes), job.tree.left_out)
