"""Starts the workers through Open MPI's mpirun, as members of the gang.

mpirun would log in to the other nodes to start its daemons. It is given `echo` in place of ssh, so it prints
each daemon's command, and the gang starts that over its own login. The nodes then need no keys for each
other, and every rank descends from a keeper that can end it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import replace
from ipaddress import IPv4Network

from ..config.placeholders import literal_command
from ..errors import FleetError
from ..gang.addresses import Address
from ..gang.failure import Failure
from ..gang.gang import Gang
from ..gang.process import Process
from ..inventory.names import fold_names
from ..protocol.facts import HasProgram
from ..transport.group import in_parallel
from ..transport.sessions import SessionPool, node_failures

_RANK_SCRIPT = 'eval "script=\\$FABFLEET_RANK_$OMPI_COMM_WORLD_RANK"; . "$script"'
_BLAME = re.compile(r"MPI_ABORT was invoked on rank (\d+)|process rank (\d+) with PID")
_OWN_ROLES = ("mpirun", "orted")


def common_subnet(addresses: Mapping[str, Address]) -> IPv4Network:
    """The narrowest of the nodes' networks that holds them all."""
    networks = {address.network for address in addresses.values() if address.network}
    shared = [net for net in networks if all(each.lies_in(net) for each in addresses.values())]
    if shared:
        return max(shared, key=lambda network: network.prefixlen)
    groups: dict[str, list[str]] = {}
    for alias, address in addresses.items():
        groups.setdefault(str(address.network or address.ip), []).append(alias)
    listing = "; ".join(f"{fold_names(aliases)} in {network}" for network, aliases in groups.items())
    raise FleetError(
        f"MPI needs one subnet that all nodes are in, and they disagree: {listing}. "
        "Leave out the odd nodes, set lan_ip to addresses of one subnet, or launch without --mpi."
    )


def require_mpi(sessions: SessionPool, aliases: list[str]) -> None:
    answers = in_parallel(aliases, lambda alias: sessions.call(alias, HasProgram(name="mpirun")))
    advice = "there is no mpirun on its PATH. Install Open MPI there, or set PATH under env in hosts.yaml."
    if errors := {alias: str(found) if found else advice for alias, found in answers if found is not True}:
        raise node_failures(errors)


class Mpirun:
    def __init__(
        self, chief: str, workers: list[Process], addresses: Mapping[str, Address], subnet: IPv4Network
    ) -> None:
        self._chief = chief
        self._workers = workers
        self._subnet = subnet
        self._marker = "fabfleet-daemon-" + os.urandom(4).hex()
        self._blamed: int | None = None
        # Nodes that are one machine are one host to MPI.
        hosts = {addresses[chief].machine: "localhost"}
        self._ranks: dict[str, list[Process]] = {}
        for worker in workers:
            address = addresses[worker.node]
            self._ranks.setdefault(hosts.setdefault(address.machine, address.ip), []).append(worker)
        self._awaited = set(self._ranks) - {"localhost"}
        self._gang: Gang | None = None
        self.process = Process(chief, "mpirun", None, literal_command(self._words()))

    def _words(self) -> list[str]:
        settings = {
            "plm": "rsh",
            "plm_rsh_agent": f"echo {self._marker}",
            "plm_rsh_no_tree_spawn": "1",
            "plm_rsh_assume_same_shell": "0",
            "oob_tcp_if_include": str(self._subnet),
            "btl_tcp_if_include": str(self._subnet),
        }
        return [
            *("mpirun", "--allow-run-as-root", "--leave-session-attached", "-wdir", "/"),
            *("--bind-to", "none", "--map-by", "slot", "-np", str(len(self._workers))),
            *("--host", ",".join(f"{host}:{len(ranks)}" for host, ranks in self._ranks.items())),
            *(word for name, text in settings.items() for word in ("--mca", name, text)),
            *("/bin/sh", "-c", _RANK_SCRIPT),
        ]

    def start(self, gang: Gang) -> None:
        """Call it once the workers are ready to be hosted. Returns when every daemon has been started."""
        self._gang = gang
        gang.start([replace(self.process, env=self._scripts("localhost"))])
        while self._awaited and not gang.failure and not gang.wait(patience=0.02):
            pass

    def _scripts(self, host: str) -> dict[str, str]:
        assert self._gang
        progress = self._gang.progress
        return {
            f"FABFLEET_RANK_{each.rank}": str(progress[each].script) for each in self._ranks.get(host, ())
        }

    def takes(self, process: Process, line: str) -> bool:
        """Whether a line of output was meant for us, not for the user."""
        if process.role not in _OWN_ROLES or not self._gang:
            return False
        if "rsh probe returned unhandled shell" in line:  # so it writes for sh, as we want
            return True
        if self._blamed is None and (blame := _BLAME.search(line)):
            self._blamed = int(blame[1] or blame[2])
        request = re.search(rf"{self._marker} +(\S+) +(.*)", line)
        if not request or request[1] not in self._awaited:
            return False
        host, number = request[1], list(self._ranks).index(request[1])
        command = literal_command(["/bin/sh", "-c", request[2]])
        node = self._ranks[host][0].node
        self._gang.start([Process(node, "orted", number, command, env=self._scripts(host), service=True)])
        self._awaited.remove(host)
        return True

    def explain(self, failure: Failure) -> Failure:
        """After MPI_Abort only mpirun knows which rank called it."""
        if not self._gang or self._blamed is None or failure.kind != "exit":
            return failure
        worker = self._workers[self._blamed]
        if failure.process and failure.process.role not in _OWN_ROLES and not failure.blames_a_peer:
            return failure
        lines = tuple(self._gang.progress[worker].last_lines)
        message = f"{worker} made mpirun abort the job (status {failure.exit_code})"
        return replace(failure, message=message, node=worker.node, process=worker, last_lines=lines)
