"""The steps of `bootstrap` and `teardown` on one member."""

from __future__ import annotations

from typing import TypedDict

from ..request import Request
from .job import Job, State


class _Status(TypedDict):
    state: State
    exit_code: int | None
    folder: str
    log: str | None
    """The file with the entry's output, or the command that shows it."""


class MemberReport(_Status, total=False):
    gpus: list[str]
    launched: bool
    was_running: bool
    error: str


class CheckJob(Request[MemberReport]):
    """Makes no folder and fetches nothing."""

    job: Job


class PrepareJob(Request[None]):
    """Does everything that can fail or take long, and that needs no token."""

    job: Job


class StartJob(Request[MemberReport]):
    job: Job
    token: str


class StopJob(Request[MemberReport]):
    job: Job
