"""The variables that torch.distributed and similar libraries read to find each other."""

from collections.abc import Mapping

from ..config.placeholders import Command
from ..transport.addresses import Address
from .process import Process

MASTER_PORT = 29500
"""Where the search for a free one starts."""


def rank_variables(counts: Mapping[str, int], master: str, port: int) -> list[tuple[str, dict[str, str]]]:
    """The node and the variables of each rank. `counts` is the number of ranks by node, in order."""
    nodes = {alias: count for alias, count in counts.items() if count}
    shared = {
        "WORLD_SIZE": sum(nodes.values()),
        "NNODES": len(nodes),
        "MASTER_ADDR": master,
        "MASTER_PORT": port,
    }
    ranks: list[tuple[str, dict[str, str]]] = []
    for node_rank, (alias, count) in enumerate(nodes.items()):
        for local in range(count):
            own = {"RANK": len(ranks), "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": count, "NODE_RANK": node_rank}
            ranks.append((alias, {name: str(value) for name, value in {**own, **shared}.items()}))
    return ranks


def interface_variables(address: Address) -> dict[str, str]:
    """For `Process.default_env`, so that the user's own settings win."""
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    return dict.fromkeys(names, address.interface) if address.interface else {}


def ranked_workers(
    counts: Mapping[str, int],
    addresses: Mapping[str, Address],
    port: int,
    command: Command,
    env: Mapping[str, str] | None = None,
) -> list[Process]:
    """Rank 0 is on the first node that has any, and `port` must be free there."""
    master = addresses[next(alias for alias, count in counts.items() if count)].ip
    return [
        Process(
            alias,
            "worker",
            rank,
            command,
            env={**(env or {}), **variables},
            default_env=interface_variables(addresses[alias]),
        )
        for rank, (alias, variables) in enumerate(rank_variables(counts, master, port))
    ]
