"""Starts and stops a job on all its members. No member starts until every one is ready."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

from ..errors import NodeError, Say
from ..inventory.inventory import SshSettings
from ..inventory.node import Node
from ..protocol.rental.job import ENDED, NEW, RUNNING, STOPPED, Job
from ..transport.agent_client import AgentClient
from ..transport.connection import NodeConnection
from ..transport.group import NodeGroup, in_parallel
from .addresses import Destination
from .host_keys import Consent, check_host_keys
from .manifest import Manifest, hide
from .provider import api_key_withheld
from .settings import Settings

RUNTIMES = ("docker", "podman", "none")
UNKNOWN = "unknown"

_REPORTED = ("state", "exit_code", "folder", "log", "gpus", "launched", "was_running", "error")
_SLACK = 300
"""Seconds that a node's own questions to its container engine may add to a step."""


@dataclass
class Member:
    destination: Destination
    node: Node
    job: Job
    state: str = UNKNOWN
    launched: bool = False
    """Whether it was this call that started the entry."""
    was_running: bool = False
    exit_code: int | None = None
    gpus: list[str] = field(default_factory=list)
    folder: str | None = None
    log: str | None = None
    error: str | None = None

    @property
    def is_well(self) -> bool:
        return not self.error and (self.state == RUNNING or (self.state == ENDED and self.exit_code == 0))


class Rental:
    def __init__(
        self,
        manifest: Manifest,
        settings: Settings,
        runtime: str,
        ssh: SshSettings,
        consent: Consent,
        say: Say,
    ) -> None:
        self._token = manifest.token
        self._settings = settings
        self._ssh = ssh
        self._consent = consent
        self._say = say
        self._agents: dict[str, AgentClient] = {}
        self.members = [
            Member(to, _node(index, to, settings), _job(index, manifest, settings, runtime))
            for index, to in enumerate(manifest.members)
        ]

    def start(self, once_checked: Callable[[], None]) -> None:
        with api_key_withheld():
            self._log_in("check")
            if not self._any_failed():
                once_checked()
                self._start_the_new()
            self._log_out()

    def stop(self) -> None:
        """Stops all that can be reached, whatever becomes of the others."""
        with api_key_withheld():
            self._log_in("stop")
            self._log_out()

    def _start_the_new(self) -> None:
        new = [member for member in self.members if member.state == NEW]
        # A teardown ends the whole job, also on a member that it could not reach.
        if not new or any(member.state == STOPPED for member in self.members):
            return
        what = "the runtime" if new[0].job.runtime == "none" else "the runtime and the image"
        self._say(f"Fetching {what} on {len(new)} of {len(self.members)} nodes.")
        self._on_each(new, lambda member: self._call(member, "prepare"))
        if not self._any_failed():
            self._say("Starting.")
            self._on_each(new, self._start_one)

    def _start_one(self, member: Member) -> None:
        member.state = UNKNOWN
        try:
            self._call(member, "start", token=self._token)
        except NodeError:
            if member.state == UNKNOWN:  # a start can fail with the entry running
                with contextlib.suppress(NodeError):
                    self._call(member, "check")
            raise

    def _log_in(self, first_step: str) -> None:
        nodes = NodeGroup([member.node for member in self.members])  # also makes room for many channels
        logins = check_host_keys([each.node for each in nodes], self._ssh, self._consent)

        def log_in(member: Member) -> None:
            login = logins[member.node.alias]
            if isinstance(login, NodeError):
                raise login
            self._agents[member.node.alias] = AgentClient(NodeConnection(member.node, login))
            self._call(member, first_step)

        self._on_each(self.members, log_in)

    def _log_out(self) -> None:
        in_parallel(self._agents.values(), AgentClient.close)

    def _call(self, member: Member, step: str, **more: str) -> None:
        settings = self._settings
        patience = 2 * settings.start_timeout + settings.settle + settings.stop_timeout + _SLACK
        report: dict[str, Any] = self._agents[member.node.alias].untyped_stream(
            f"rental.member.{step}", {"job": asdict(member.job), **more}, timeout=patience
        )
        for key in report.keys() & _REPORTED:
            setattr(member, key, report[key])
        if member.error:
            raise NodeError(member.error)

    def _on_each(self, members: list[Member], work: Callable[[Member], None]) -> None:
        for member, outcome in in_parallel(members, work):
            if isinstance(outcome, NodeError):
                member.error = hide(self._token, str(outcome))

    def _any_failed(self) -> bool:
        return any(member.error for member in self.members)


def _node(index: int, to: Destination, settings: Settings) -> Node:
    return Node(f"node{index}", to.host, "~", user=to.user, port=to.port, python=settings.python)


def _job(index: int, manifest: Manifest, settings: Settings, runtime: str) -> Job:
    prefix = settings.env_prefix
    return Job(
        id=manifest.job,
        index=index,
        runtime=runtime,
        image=manifest.image,
        url=manifest.api + manifest.runtime_path,
        sha256=manifest.runtime_sha256,
        max_bytes=int(settings.max_runtime_mb * 2**20),
        user_agent=settings.user_agent,
        entry=settings.entry,
        env={
            f"{prefix}_JOB": manifest.job,
            f"{prefix}_API": manifest.api,
            f"{prefix}_NODE": str(index),
            "PYTHONUNBUFFERED": "1",
        },
        token_variable=f"{prefix}_TOKEN",
        start_timeout=settings.start_timeout,
        stop_timeout=settings.stop_timeout,
        settle=settings.settle,
    )
