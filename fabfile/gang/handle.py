"""`status`, `logs`, `stop`, `collect` and `clean` for workers and launched jobs."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..common.files import read_chunks
from ..errors import InputError, NodeError, RunBusyError, Say, suggest
from ..inventory.inventory import Inventory
from ..runs.folder import RunFolder
from ..runs.handle import Cleaned, Counts, RunHandle
from ..transport.agent_client import AgentClient
from ..transport.connection import NodeConnection
from ..transport.group import NodeGroup, failures

Reports = dict[str, dict[str, Any]]
"""By alias, what agent/gang/record.py reports."""

_FOLLOW_PAUSE = 0.5
_ANSWER_SECONDS = 60


def states(run: RunFolder, reports: Reports) -> dict[str, str]:
    """By process: running, ok, failed, or ended (by `stop`, or because another failed)."""

    def state(process: dict[str, Any]) -> str:
        report = reports.get(process["node"], {"codes": {}, "ending": None})
        code = report["codes"].get(process["name"])
        if code is not None:
            return "failed" if code else "ok"
        if report["ending"] == "finished" and process["service"]:
            return "ok"
        return {None: "running", "lost": "failed", "absent": "failed"}.get(report["ending"], "ended")

    return {process["name"]: state(process) for process in run.info["processes"]}


def settle(run: RunFolder, reports: Reports) -> None:
    """Stores the reports, and marks the run finished if they say so. Call it as the run's controller."""
    endings = {reports.get(alias, {}).get("ending") for alias in run.info["nodes"]}
    found = set(states(run, reports).values())
    state = "stopped" if "stopped" in endings else "finished" if found == {"ok"} else "failed"
    over = {} if None in endings else {"finished": True, "state": state}
    run.update(reports=reports, **over)


class GangHandle(RunHandle):
    def __init__(self, run: RunFolder, inventory: Inventory, say: Say) -> None:
        super().__init__(run, inventory, say)
        self._fresh: Reports = {}
        self._agents: dict[str, AgentClient] = {}

    @property
    def _reports(self) -> Reports:
        stored: Reports = self.run.info["reports"]
        return stored if self.run.finished else stored | self._fresh

    def probe(self, agent: AgentClient) -> None:
        self._ask(agent, "report")

    def _ask(self, agent: AgentClient, operation: str) -> dict[str, Any]:
        # The node's workdir may have changed in hosts.yaml since the run began.
        arguments = {"run": self.run.id, "workdir": self.run.as_used(agent.node).workdir}
        report: dict[str, Any] = agent.untyped_stream(
            f"gang.record.{operation}", arguments, timeout=_ANSWER_SECONDS
        )
        self._fresh[agent.node.alias] = report
        return report

    def counts(self) -> Counts:
        self._store()
        found = Counter(states(self.run, self._reports).values())
        return Counts(sum(found.values()), found["ok"], found["failed"], found["running"])

    def _store(self) -> None:
        if self._fresh and not self.run.finished:
            # An attached controller will do it, and knows better.
            with contextlib.suppress(RunBusyError, OSError), self.run.controlled():
                if not self.run.finished:
                    settle(self.run, self._reports)

    def collect(self) -> dict[str, str]:
        with self._logged_in():
            return self._visit(self._collect)

    def stop(self) -> dict[str, str]:
        with self._logged_in():
            return self._visit(lambda agent: self._collect(agent, "stop"))

    def clean(self, force: bool, dry_run: bool = False) -> Cleaned:
        def clean_node(agent: AgentClient) -> None:
            if self._collect(agent, "stop" if force and not dry_run else "report")["ending"] is None and not (
                force and dry_run
            ):
                raise NodeError(f"{self.run.name} still runs there. Stop it first, or give --force.")
            if not dry_run:
                agent.untyped_call("gang.record.remove", run=self.run.id, workdir=agent.node.workdir)

        with self._logged_in():
            return Cleaned(failures=self._visit(clean_node))

    def logs(self, name: str | None, failed: bool, follow: bool) -> Iterator[tuple[str, bytes]]:
        """Fetches what is new first. Of a node that is down it shows what was fetched before."""
        names = [process["name"] for process in self.run.info["processes"]]
        if name is not None:
            name = name if name in names else f"worker-{name}" if f"worker-{name}" in names else name
            if name not in names:
                raise InputError(f"the run {self.run.name} has no process '{name}'. {suggest(name, names)}")
        shown = dict.fromkeys([name] if name else names, 0)
        warned: set[str] = set()
        with self._logged_in():
            while True:
                errors = self._visit(self._collect)
                for alias in sorted(errors.keys() - warned):
                    self.say(f"{alias}: {errors[alias]}")
                warned |= errors.keys()
                state = states(self.run, self._reports)
                for each in shown:
                    if self._log(each).exists() and (not failed or state[each] == "failed"):
                        for piece in read_chunks(str(self._log(each)), shown[each]):
                            shown[each] += len(piece)
                            yield each, piece
                if not follow or all(state[each] != "running" for each in shown):
                    return
                time.sleep(_FOLLOW_PAUSE)

    def _log(self, name: str) -> Path:
        return self.run.path / "logs" / f"{name}.log"

    def _collect(self, agent: AgentClient, operation: str = "report") -> dict[str, Any]:
        """The report first: if it says that the gang has ended, the logs that follow are whole."""
        report = self._ask(agent, operation)
        sizes = {
            name: self._log(name).stat().st_size if self._log(name).exists() else 0
            for name in report["codes"]
        }
        writing: list[str] = []

        def write(frame: Any) -> None:
            if isinstance(frame, dict):
                writing[:] = [frame["log"]]
                return
            name = writing[0]
            self._log(name).parent.mkdir(exist_ok=True)
            # At its offset, so that two collectors at once write the same bytes to the same place.
            with open(os.open(self._log(name), os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
                file.seek(sizes[name])
                sizes[name] += file.write(frame)

        arguments = {"run": self.run.id, "workdir": agent.node.workdir, "offsets": sizes}
        agent.untyped_stream("gang.record.send_logs", arguments, on_frame=write, timeout=_ANSWER_SECONDS)
        return report

    @contextlib.contextmanager
    def _logged_in(self) -> Iterator[None]:
        try:
            yield
        finally:
            while self._agents:
                self._agents.popitem()[1].close()

    def _visit(self, work: Callable[[AgentClient], object]) -> dict[str, str]:
        def attend(connection: NodeConnection) -> None:
            alias = connection.node.alias
            if alias not in self._agents:
                self._agents[alias] = AgentClient(connection)
            try:
                work(self._agents[alias])
            except NodeError:
                self._agents.pop(alias).close()
                raise

        errors = failures(NodeGroup(self.run.nodes(self.inventory), self.inventory.ssh).each(attend))
        self._store()
        return errors
