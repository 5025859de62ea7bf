"""`launch`: finds the nodes' addresses, then runs the gang, again after a failure if that was asked."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ..common.processes import GRACE
from ..config.value import Value
from ..debug import log
from ..errors import FleetError, Say
from ..gang.addresses import Address, describe_unreached, find_addresses
from ..gang.failure import Failure
from ..gang.gang import Gang, OnLine
from ..gang.ports import free_port
from ..gang.process import Process
from ..gang.recorded import STARTUP_SECONDS, GangRun
from ..inventory.inventory import Project
from ..transport.logout import warn_about_logout
from ..transport.sessions import SessionPool
from .layout import NodeRoles, plan_processes
from .mpi import Mpirun
from .mpi_setup import MpiSetup, set_up_mpi
from .roles import role_processes
from .settings import JobSettings

_RENDEZVOUS_PORT = 29400


class Job:
    def __init__(
        self,
        sessions: SessionPool,
        members: list[NodeRoles],
        settings: JobSettings,
        say: Say,
        on_line: OnLine,
    ) -> None:
        """Logs in and looks at the network. Starts nothing."""
        self._sessions, self._settings, self._say, self._on_line = sessions, settings, say, on_line
        sessions.require()
        self.addresses: dict[str, Address] = find_addresses(sessions, [member.alias for member in members])
        self.members = [
            replace(member, workers=sessions.agents[member.alias].slots) if member.workers is None else member
            for member in members
        ]
        self._chief = members[0].alias
        self._mpi: MpiSetup | None = None
        if settings.mpi:
            # mpirun numbers the ranks machine by machine.
            machines = [address.machine for address in self.addresses.values()]
            self.members.sort(key=lambda member: machines.index(self.addresses[member.alias].machine))
            taking_part = [each.alias for each in self.members if each.workers or each.alias == self._chief]
            self._mpi = set_up_mpi(
                sessions, {alias: self.addresses[alias] for alias in taking_part}, settings.env
            )
        self.subnet = self._mpi.subnet if self._mpi else None
        self.plan = plan_processes(self.members)
        self._check_reach()
        self.run: GangRun | None = None
        self.restarts = 0

    def _check_reach(self) -> None:
        """All must reach the chief and rank 0. Whether they contact the rest is up to the program."""
        contacted = (self._chief, next(planned.node for planned in self.plan if planned.role == "worker"))
        for alias, address in self.addresses.items():
            if address.unreached_by and (alias in contacted or self._settings.mpi):
                raise FleetError(describe_unreached(alias, address))
            if address.unreached_by:
                self._say(f"warning: {describe_unreached(alias, address)}")

    def execute(self, project: Project, name: Value | None) -> Failure | None:
        """The job forms a run if it is detached or has a name."""
        if self._settings.detach:
            warn_about_logout(self._sessions, self._say)
        if name or self._settings.detach:
            self.run = GangRun(project, name, "launch", self._sessions.nodes.values())
        most = self._settings.max_restarts
        with self.run.controlled() if self.run else contextlib.nullcontext():
            while True:
                log.debug("%s: leading attempt %d of the job", self._chief, self.restarts + 1)
                failure = self._attempt()
                if failure is None or failure.kind == "cancelled" or self.restarts == most:
                    return failure
                self.restarts += 1
                self._say(f"{failure}\nStarting again: restart {self.restarts} of {most}")

    def _attempt(self) -> Failure | None:
        sessions, settings, chief = self._sessions, self._settings, self._chief
        processes = role_processes(sessions, self.plan, self.addresses, settings, self.restarts)
        workers = [process for process in processes if not process.service]
        mpi = Mpirun(self._mpi, chief, workers, self.addresses) if self._mpi else None
        rendezvous = (
            (self.addresses[chief].ip, free_port(sessions, chief, _RENDEZVOUS_PORT))
            if settings.detach
            else None
        )

        def on_line(process: Process, stream: int, line: str) -> None:
            if not (mpi and mpi.takes(process, line)) and not settings.detach:
                self._on_line(process, stream, line)

        aliases = [member.alias for member in self.members]
        record = self.run.description if self.run else None
        with Gang(sessions, aliases, on_line=on_line, timeout=settings.timeout, record=record) as gang:
            if self.run:
                self.run.track(gang, [*processes, *([mpi.process] if mpi else [])])
            gang.start(processes)
            if gang.wait_ready() and mpi:
                mpi.start(gang)
            workers_done = gang.wait(timeout=STARTUP_SECONDS) if settings.detach else gang.wait()
            if workers_done:
                gang.wait(processes, timeout=GRACE)  # Servers may be about to end by themselves.
            elif self.run and rendezvous and not gang.failure:
                self.run.release(rendezvous)
        failure = gang.failure
        if failure and workers_done:
            self._say(f"warning: after all workers had finished, {failure}")
            return None
        return mpi.explain(failure) if mpi and failure else failure
