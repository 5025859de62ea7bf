"""`launch --snapshot`: each node runs the job in a copy of the code, which later syncs do not reach."""

from __future__ import annotations

import os

from ..common.files import remove_tree
from ..deploy.frozen import freeze
from ..deploy.snapshots import Snapshots, some_paths
from ..deploy.sync import Sync
from ..errors import NodeError, Say
from ..inventory.inventory import Inventory
from ..protocol.deploy.snapshot import CopyAsFound, FinishSnapshot, HasSnapshot
from ..protocol.gang.record import gang_folder
from ..runs.folder import RunFolder
from ..transport.agent_client import AgentClient
from ..transport.sessions import SessionPool


def place_snapshot(
    sessions: SessionPool, inventory: Inventory, sync: Sync | None, run: RunFolder, say: Say
) -> dict[str, str]:
    """Returns each node's folder. Without `sync`, the code is what the nodes have, and must be the same on all."""
    if sync is None:
        return _as_found(sessions, run)
    code, scratch = freeze(inventory, sync, run.state / "code", say), run.state / "incoming"
    snapshots = Snapshots(code, scratch)

    def place(agent: AgentClient) -> str:
        path, folder = _paths(agent, run, code.name[:12])
        if not agent.call(HasSnapshot(folder=folder)):
            snapshots.place(agent, sync.tree, folder, outputs=[])
        return path

    try:
        return sessions.on_all(place)
    finally:
        remove_tree(str(scratch))


def _as_found(sessions: SessionPool, run: RunFolder) -> dict[str, str]:
    name = os.urandom(6).hex()

    def copy(agent: AgentClient) -> dict[str, str]:
        folder = _paths(agent, run, name)[1]
        hashes = agent.call(CopyAsFound(folder=folder, outputs=[]))
        if not hashes:
            raise NodeError("nothing was ever synced to it, so --snapshot has no code to freeze")
        agent.call(FinishSnapshot(folder=folder, outputs=[], large={}))
        return {path: hash for path, hash in hashes.items() if path != "hosts.yaml"}

    (first, expected), *others = sessions.on_all(copy).items()
    for alias, hashes in others:
        if differing := {path for path, _ in hashes.items() ^ expected.items()}:
            raise NodeError(
                f"{alias}: its code differs from that on {first}, in {some_paths(differing)}. Leave out --no-sync."
            )
    return {alias: _paths(agent, run, name)[0] for alias, agent in sessions.agents.items()}


def _paths(agent: AgentClient, run: RunFolder, name: str) -> tuple[str, str]:
    """The copy's whole path, and its path below the workdir's .fabfleet/."""
    path = f"{gang_folder(agent.workdir, run.id, agent.node.alias)}/code-{name}"
    return path, os.path.relpath(path, f"{agent.workdir}/.fabfleet")
