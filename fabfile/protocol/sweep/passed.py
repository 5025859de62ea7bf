"""The values of a sweep's `pass_env`. They stay in the memory of the agent and its pools."""

from __future__ import annotations

from collections.abc import Iterable

from ..request import Request
from .journal import FileSettings

VARIABLE = "FABFLEET_PASSED"
"""A pool inherits the values as JSON in this variable, so that it can tell them from the node's own."""


def names_in(files: Iterable[FileSettings | None]) -> list[str]:
    return sorted({name for file in files if file for name in file.get("pass_env", ())})


class PassValues(Request[None]):
    """They go to the pools that this login starts, and to those that run the queue to which it is attached."""

    values: dict[str, str]
