"""The processes of one attempt, each with the variables through which it finds the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..gang.addresses import Address
from ..gang.ports import free_port
from ..gang.process import Process
from ..gang.ranks import MASTER_PORT, interface_variables, rank_variables
from ..transport.sessions import SessionPool
from .layout import Seat
from .recipe import Recipe

SCHEDULER_PORT = 13100
"""Where the search for a free one starts."""


def role_processes(
    sessions: SessionPool, seats: list[Seat], addresses: Mapping[str, Address], recipe: Recipe, restarts: int
) -> list[Process]:
    counts = Counter(seat.node for seat in seats if seat.role == "worker")
    master = next(iter(counts))
    ranks = rank_variables(counts, addresses[master].ip, free_port(sessions, master, MASTER_PORT))
    ps_lite = _ps_lite_variables(sessions, seats, addresses)

    def process(seat: Seat) -> Process:
        address, is_worker = addresses[seat.node], seat.role == "worker"
        env = {"FABFLEET_RESTART_COUNT": str(restarts)} | (ranks[seat.rank][1] if is_worker else {})
        default_env = interface_variables(address)
        if ps_lite:
            env |= ps_lite | {"DMLC_ROLE": seat.role}
            # Left to itself, ps-lite announces its first interface, which may be docker0.
            default_env["DMLC_NODE_HOST"] = address.ip
            default_env |= {"DMLC_INTERFACE": address.interface} if address.interface else {}
        return Process(
            seat.node,
            seat.role,
            seat.rank,
            recipe.commands[seat.role],
            values={"role": seat.role, "rank": str(seat.rank)},
            env=env | recipe.env,
            default_env=default_env,
            service=not is_worker,
            hosted=is_worker and recipe.mpi,
        )

    return [process(seat) for seat in seats]


def _ps_lite_variables(
    sessions: SessionPool, seats: list[Seat], addresses: Mapping[str, Address]
) -> dict[str, str]:
    roles = Counter(seat.role for seat in seats)
    if not roles["server"]:
        return {}
    chief = seats[0].node
    return {
        "DMLC_PS_ROOT_URI": addresses[chief].ip,
        "DMLC_PS_ROOT_PORT": str(free_port(sessions, chief, SCHEDULER_PORT)),
        "DMLC_NUM_SERVER": str(roles["server"]),
        "DMLC_NUM_WORKER": str(roles["worker"]),
    }
