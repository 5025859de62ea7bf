"""Trials as gangs over SSH."""

from __future__ import annotations

import threading
from dataclasses import replace

from ..common.environment import combine
from ..deploy.sync import Sync, preparing
from ..errors import NodeError, Say
from ..gang.failure import Failure
from ..gang.gang import Gang
from ..gang.ports import free_port
from ..gang.process import Process
from ..gang.ranks import MASTER_PORT, ranked_workers
from ..inventory.inventory import Inventory
from ..inventory.node import Node
from ..transport.addresses import find_addresses
from ..transport.sessions import SessionPool, node_failures
from .options import Options
from .trial import Log, Status, Trial

_STATUSES: dict[str, Status] = {"exit": "fail", "lost": "fail", "timeout": "hang", "cancelled": "interrupted"}


class SshTrials:
    def __init__(
        self, inventory: Inventory, nodes: list[Node], options: Options, sync: bool, say: Say
    ) -> None:
        self.nodes = [node.alias for node in nodes]
        self._options = options
        in_project = options.runner and inventory.project.relative(options.runner)
        self._runner = f"./{in_project}" if in_project else str(options.runner)
        if options.checks_network:  # it needs nothing of the project, not even a Python that setup builds
            nodes = [replace(node, workdir="~", environment_place="") for node in nodes]
            nodes = [replace(node, python="python3") if inventory.project.setup else node for node in nodes]
        wanted = sync and not options.checks_network
        job = Sync(inventory, say, also=[in_project] if in_project else []) if wanted else None
        self._sessions = SessionPool(nodes, inventory.ssh, preparing(job, nodes))
        self._gangs: set[Gang] = set()
        self._interrupted = threading.Event()
        try:
            # Their trials fail at once, instead of each waiting for the same login.
            self._absent = self._sessions.log_in()
            if len(self._absent) == len(nodes):
                raise node_failures(self._absent)
            self._addresses = find_addresses(self._sessions, [a for a in self.nodes if a not in self._absent])
        except BaseException:
            self.close()
            raise

    def run(self, trial: Trial, log: Log) -> None:
        addresses = [self._addresses[alias].ip if alias in self._addresses else "" for alias in trial.nodes]
        command, trial.command = self._options.command_for(trial.name, self._runner, addresses)
        log()
        try:
            if absent := {alias: self._absent[alias] for alias in trial.nodes if alias in self._absent}:
                raise node_failures(absent)
            port = free_port(self._sessions, trial.nodes[0], MASTER_PORT)
        except NodeError as error:
            trial.status, trial.reason = "fail", str(error)
            return
        env = {"FABFLEET_NODES": ",".join(trial.nodes)}
        workers = ranked_workers(dict.fromkeys(trial.nodes, 1), self._addresses, port, command, env)
        failure = self._run_gang(
            [replace(each, env=combine(each.env, self._options.env)) for each in workers], log
        )
        trial.status = _STATUSES[failure.kind] if failure else "pass"
        trial.reason = _describe(failure) if failure else ""

    def _run_gang(self, workers: list[Process], log: Log) -> Failure | None:
        gang = Gang(
            self._sessions,
            [worker.node for worker in workers],
            on_line=lambda process, _, line: log(f"{process.node}: {line}"),
            timeout=self._options.timeout,
        )
        self._gangs.add(gang)
        try:
            if self._interrupted.is_set():
                gang.cancel()
            with gang:
                gang.start(workers)
                gang.wait()
        finally:
            self._gangs.discard(gang)
        return gang.failure

    def interrupt(self) -> None:
        self._interrupted.set()
        for gang in list(self._gangs):
            gang.cancel()

    def close(self) -> None:
        self._sessions.close()


def _describe(failure: Failure) -> str:
    message = failure.message.removeprefix(f"{failure.process} ")
    if failure.kind != "exit":
        return message
    last_line = next((line.strip() for line in reversed(failure.last_lines) if line.strip()), None)
    return f"{failure.node} {message}" + (f": {last_line}" if last_line else "")
