"""`collect` and `clean` for a launched job, which has an `{out}` and a `{checkpoint}` beside its logs."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

from ..deploy.copy import Get, Tally
from ..errors import NodeError, UnreachableError
from ..gang.handle import GangHandle
from ..gang.states import process_states
from ..protocol.gang.job import OUT, FindLeftovers
from ..protocol.gang.record import Report, gang_folder
from ..runs.folder import RunFolder
from ..runs.handle import Cleaned
from ..transport.agent_client import AgentClient
from ..transport.group import failures


def stop_mark(run: RunFolder) -> Path:
    """It reaches a controller that is between two attempts, when the nodes have nothing to stop."""
    return run.state / "stop"


class JobHandle(GangHandle):
    _is_forced = False

    def stop(self) -> dict[str, str]:
        with contextlib.suppress(OSError):  # A full disk must not keep anyone from stopping the run.
            stop_mark(self.run).touch()
        return super().stop()

    def collect(self) -> dict[str, str]:
        def collect_from(agent: AgentClient) -> None:
            self.collect_from(agent)
            if self._fresh[agent.node.alias]["ending"] is None:
                self._fetch_what_can_be(agent)  # The job may be writing a file.

        return failures(self._on_each_node(collect_from))

    def poll(self) -> dict[str, str]:
        return super().collect()

    def _fetch(self, agent: AgentClient, report: Report) -> None:
        super()._fetch(agent, report)
        if report["ending"] is not None:
            (self._fetch_what_can_be if self._is_forced else self.fetch_out)(agent)

    def fetch_out(self, agent: AgentClient) -> None:
        alias, tally = agent.node.alias, Tally()
        if agent.call(FindLeftovers(run=self.run.id, strays=False))["has_out"]:
            source = os.path.join(gang_folder(agent.workdir, self.run.id, alias), OUT)
            Get(source, str(self.run.path / OUT), keep_name=False).apply(agent, tally)
            for path, reason in tally.report.skipped.items():
                self.say(f"warning: {alias}: {path} was not fetched, since it is {reason}")

    def _fetch_what_can_be(self, agent: AgentClient) -> None:
        try:
            self.fetch_out(agent)
        except UnreachableError:
            raise
        except NodeError as error:
            self.say(f"warning: {agent.node.alias}: {error}")

    def clean(self, force: bool, dry_run: bool = False) -> Cleaned:
        self._is_forced = force
        if not force and not self.run.finished:
            self._on_each_node(self.probe)  # Whether the checkpoint is still needed depends on all nodes.
        return super().clean(force, dry_run)

    def _check_removable(self, agent: AgentClient) -> None:
        left = agent.call(FindLeftovers(run=self.run.id, strays=True))
        if left["strays"]:
            raise NodeError(
                f"the job wrote {left['strays'][0]}, which nothing collects. Fetch it with get, then give --force."
            )
        states = process_states(self.run, self.reports).values()
        if left["has_checkpoint"] and set(states) != {"ok"}:
            raise NodeError("it has the checkpoint that resume would go on from. Give --force to drop that.")
