"""Which roles run where: from one of Hetu's cluster files, or from the nodes' slots."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from ..config.loader import load_yaml
from ..config.value import Section, Value
from ..errors import InputError
from ..gang.hosts import node_for_host
from ..inventory.inventory import Inventory
from ..inventory.names import MAX_NODES
from ..inventory.node import MAX_SLOTS, Node, existing_file

_KEYS = ("host", "servers", "workers", "chief")


@dataclass(frozen=True)
class NodeRoles:
    """How many processes of each role one node of the job runs."""

    node: Node
    servers: int
    workers: int | None
    """None until a node whose slots are `auto` has told its cores."""

    @property
    def alias(self) -> str:
        return self.node.alias


@dataclass(frozen=True)
class PlannedProcess:
    node: str
    role: str
    rank: int


def plan_processes(members: list[NodeRoles]) -> list[PlannedProcess]:
    """The chief is the first member, so its ranks come first."""
    if unknown := [member.alias for member in members if member.workers is None]:
        raise InputError(f"{unknown[0]} has 'slots: auto', which only the node can tell. Give it a number.")
    servers = [member.alias for member in members for _ in range(member.servers)]
    workers = [member.alias for member in members for _ in range(member.workers or 0)]
    by_role = {"scheduler": [members[0].alias] if servers else [], "server": servers, "worker": workers}
    return [
        PlannedProcess(alias, role, rank)
        for role, aliases in by_role.items()
        for rank, alias in enumerate(aliases)
    ]


def one_worker_a_slot(nodes: list[Node]) -> list[NodeRoles]:
    return [NodeRoles(node, 0, node.slots) for node in nodes]


def read_cluster_file(inventory: Inventory, name: Value) -> list[NodeRoles]:
    listing = load_yaml(Path(name.text()).expanduser()).section(["nodes"]).required("nodes")
    entries = [entry.section(_KEYS) for entry in listing.items()]
    if len(entries) > MAX_NODES:
        raise listing.error(f"more than the limit of {MAX_NODES:,} nodes")
    members: dict[str, NodeRoles] = {}
    for keys in entries:
        member = _read_member(inventory, keys)
        if members.setdefault(member.alias, member) is not member:
            raise keys["host"].error(f"'{member.alias}' is listed twice")
    chiefs = [at for at, keys in enumerate(entries) if keys.read("chief", Value.switch, False)]
    if not chiefs:
        raise listing.error("no node is the chief. Give exactly one of them 'chief: true'.")
    ordered = list(members.values())
    if len(chiefs) > 1:
        first, second = (ordered[at].alias for at in chiefs[:2])
        problem = f"{first} and {second} are both the chief. Give only one of them 'chief: true'."
        raise entries[chiefs[1]]["chief"].error(problem)
    if not any(member.workers for member in ordered):
        raise listing.error("no node has any workers. Give one of them, say, 'workers: 2'.")
    chief = ordered.pop(chiefs[0])
    return [chief, *(member for member in ordered if member.servers or member.workers)]


def _read_member(inventory: Inventory, keys: Section) -> NodeRoles:
    servers, workers = (keys.read(key, lambda value: value.integer(0, MAX_SLOTS), 0) for key in _KEYS[1:3])
    return NodeRoles(node_for_host(inventory, keys.required("host")), servers, workers)


def without_nodes(members: list[NodeRoles], excluded: Collection[str], file: str) -> list[NodeRoles]:
    """A cluster file's nodes less those of `--exclude`, which must leave the job each of its roles."""
    left = [member for member in members if member.alias not in excluded]
    if members[0].alias in excluded:
        raise InputError(
            f"--exclude: {members[0].alias} is the chief. Make another node the chief in {file}."
        )
    if not any(member.workers for member in left):
        raise InputError(f"--exclude: leaves none of the workers in {file}")
    if any(member.servers for member in members) and not any(member.servers for member in left):
        raise InputError(f"--exclude: leaves none of the servers in {file}")
    return left


def as_reached(members: list[NodeRoles], inventory: Inventory, identity: Value | None) -> list[NodeRoles]:
    """Applies `--identity`. Without an inventory, every node works in the current folder's path."""
    key = existing_file(identity, Path.cwd()) if identity else None

    def adjusted(node: Node) -> Node:
        workdir = node.workdir if inventory.path else str(Path.cwd())
        return replace(node, identity=key or node.identity, workdir=workdir)

    return [replace(member, node=adjusted(member.node)) for member in members]
