"""The layout of a distributed job."""

from collections.abc import Mapping
from typing import Any

from ..training.layout import NodeRoles, PlannedProcess
from ..transport.addresses import Address
from .text import table


def layout_table(
    members: list[NodeRoles], plan: list[PlannedProcess], addresses: Mapping[str, Address]
) -> str:
    """Without `addresses`, as in a plan, their columns are left out."""
    ranks: dict[tuple[str, str], list[int]] = {}
    for planned in plan:
        ranks.setdefault((planned.node, planned.role), []).append(planned.rank)

    def row(alias: str) -> list[Any]:
        own = ranks.get((alias, "worker"), [])
        duties = ["chief"] * (alias == members[0].alias) + ["scheduler"] * ((alias, "scheduler") in ranks)
        span = "-".join(map(str, dict.fromkeys(own[:1] + own[-1:])))
        network = [addresses[alias].ip, addresses[alias].interface] if addresses else []
        return [alias, *network, len(ranks.get((alias, "server"), [])), len(own), span, ", ".join(duties)]

    headers = [
        "node",
        *(["address", "interface"] if addresses else []),
        "servers",
        "workers",
        "ranks",
        "also",
    ]
    return table(headers, [row(member.alias) for member in members])
