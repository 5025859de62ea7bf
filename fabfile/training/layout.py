"""Which roles run where: from one of Hetu's cluster files, or from the nodes' slots."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from ..config.loader import load_yaml
from ..config.value import Section, Value
from ..errors import InputError
from ..inventory.inventory import Inventory
from ..inventory.names import MAX_NODES
from ..inventory.node import MAX_SLOTS, Node, existing_file

_KEYS = ("host", "servers", "workers", "chief")


@dataclass(frozen=True)
class Member:
    node: Node
    servers: int
    workers: int | None
    """None until a node whose slots are `auto` has told its cores."""

    @property
    def alias(self) -> str:
        return self.node.alias


@dataclass(frozen=True)
class Seat:
    node: str
    role: str
    rank: int


def seats(members: list[Member]) -> list[Seat]:
    """The chief is the first member, so its ranks come first."""
    if unknown := [member.alias for member in members if member.workers is None]:
        raise InputError(f"{unknown[0]} has 'slots: auto', which only the node can tell. Give it a number.")
    servers = [member.alias for member in members for _ in range(member.servers)]
    workers = [member.alias for member in members for _ in range(member.workers or 0)]
    by_role = {"scheduler": [members[0].alias] if servers else [], "server": servers, "worker": workers}
    return [
        Seat(alias, role, rank) for role, aliases in by_role.items() for rank, alias in enumerate(aliases)
    ]


def one_worker_a_slot(nodes: list[Node]) -> list[Member]:
    return [Member(node, 0, node.slots) for node in nodes]


def read_cluster_file(inventory: Inventory, name: Value) -> list[Member]:
    listing = load_yaml(Path(name.text()).expanduser()).section(["nodes"]).required("nodes")
    entries = [entry.section(_KEYS) for entry in listing.items()]
    if len(entries) > MAX_NODES:
        raise listing.error(f"more than the limit of {MAX_NODES:,} nodes")
    members: dict[str, Member] = {}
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


def _read_member(inventory: Inventory, keys: Section) -> Member:
    servers, workers = (keys.read(key, lambda value: value.integer(0, MAX_SLOTS), 0) for key in _KEYS[1:3])
    origin = keys.required("host")
    host = origin.text().strip()
    if host == "localhost" and host not in inventory.nodes:
        return Member(replace(inventory.find_or_assume(host, origin), local=True), servers, workers)
    known_as = [node.alias for node in inventory.nodes.values() if host in (node.host, node.lan_ip)]
    alias = known_as[0] if len(known_as) == 1 and host not in inventory.nodes else host
    return Member(inventory.find_or_assume(alias, origin), servers, workers)


def as_reached(members: list[Member], inventory: Inventory, identity: Value | None) -> list[Member]:
    """With the key of `--identity`, and without a hosts.yaml in the current folder's path."""
    key = existing_file(identity, Path.cwd()) if identity else None

    def adjusted(node: Node) -> Node:
        workdir = node.workdir if inventory.path else str(Path.cwd())
        return replace(node, identity=key or node.identity, workdir=workdir)

    return [replace(member, node=adjusted(member.node)) for member in members]
