"""The node behind a name that hosts.yaml need not list."""

from dataclasses import replace

from ..config.value import Value
from ..inventory.inventory import Inventory
from ..inventory.node import Node


def node_for_host(inventory: Inventory, name: Value) -> Node:
    """The name is an alias, a node's address, `localhost`, or else an SSH destination."""
    host = name.text().strip()
    if host == "localhost" and host not in inventory.nodes:
        return replace(inventory.find_or_assume(host, name), local=True)
    known_as = [node.alias for node in inventory.nodes.values() if host in (node.host, node.lan_ip)]
    alias = known_as[0] if len(known_as) == 1 and host not in inventory.nodes else host
    return inventory.find_or_assume(alias, name)
