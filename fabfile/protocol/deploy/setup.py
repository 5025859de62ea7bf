"""Building a node's environment with `project.setup`."""

from __future__ import annotations

from typing import TypedDict

from ...common.command import CommandSpec
from ..request import StreamingRequest


class SetupStarted(TypedDict):
    started: bool


class RunSetup(StreamingRequest[bool, SetupStarted]):
    """Whether the command had to run."""

    command: CommandSpec
    stamp: str
    """A hash of the command and of the files that it depends on."""
    force: bool
    once: bool
    """For an earlier round's environment: it runs only if it never has since that was built."""
