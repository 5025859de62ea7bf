"""The processes of one attempt, each with the variables through which it finds the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from ..common.environment import combine
from ..gang.ports import free_port
from ..gang.process import Process
from ..gang.ranks import MASTER_PORT, interface_variables, rank_variables
from ..transport.addresses import Address
from ..transport.sessions import SessionPool
from .layout import PlannedProcess
from .settings import JobSettings

SCHEDULER_PORT = 13100
"""Where the search for a free one starts."""


def role_processes(
    sessions: SessionPool,
    plan: list[PlannedProcess],
    addresses: Mapping[str, Address],
    settings: JobSettings,
    restarts: int,
    folders: Mapping[str, Mapping[str, str]],
    code: Mapping[str, str],
) -> list[Process]:
    """`folders` has the paths of `{out}` and `{checkpoint}` by node, if the job forms a run.

    `code` has each node's snapshot, if there are any.
    """
    counts = Counter(planned.node for planned in plan if planned.role == "worker")
    master = next(iter(counts))
    ranks = rank_variables(counts, addresses[master].ip, free_port(sessions, master, MASTER_PORT))
    ps_lite = _ps_lite_variables(sessions, plan, addresses)

    def process(planned: PlannedProcess) -> Process:
        address, is_worker = addresses[planned.node], planned.role == "worker"
        env = {"FABFLEET_RESTART_COUNT": str(restarts)} | (ranks[planned.rank][1] if is_worker else {})
        own_folders = dict(folders.get(planned.node, {}))
        env |= {f"FABFLEET_{name.upper()}": path for name, path in own_folders.items()}
        default_env = interface_variables(address)
        if ps_lite:
            env |= ps_lite | {"DMLC_ROLE": planned.role}
            # Left to itself, ps-lite announces its first interface, which may be docker0.
            default_env["DMLC_NODE_HOST"] = address.ip
            default_env |= {"DMLC_INTERFACE": address.interface} if address.interface else {}
        return Process(
            planned.node,
            planned.role,
            planned.rank,
            settings.commands[planned.role],
            values=settings.commands[planned.role].values(
                {"role": planned.role, "rank": planned.rank, **own_folders}
            ),
            env=combine(env, settings.env),
            default_env=default_env,
            cwd=code.get(planned.node, "."),
            service=not is_worker,
            hosted=is_worker and settings.mpi,
        )

    return [process(planned) for planned in plan]


def _ps_lite_variables(
    sessions: SessionPool, plan: list[PlannedProcess], addresses: Mapping[str, Address]
) -> dict[str, str]:
    roles = Counter(planned.role for planned in plan)
    if not roles["server"]:
        return {}
    chief = plan[0].node
    return {
        "DMLC_PS_ROOT_URI": addresses[chief].ip,
        "DMLC_PS_ROOT_PORT": str(free_port(sessions, chief, SCHEDULER_PORT)),
        "DMLC_NUM_SERVER": str(roles["server"]),
        "DMLC_NUM_WORKER": str(roles["worker"]),
    }
