"""Requests that run Slurm's programs on the machine that submits jobs."""

from __future__ import annotations

import re
from typing import TypedDict

from ..request import Request


class ProgramOutput(TypedDict):
    status: int
    stdout: str
    stderr: str


class JobRow(TypedDict):
    id: str
    task: int | None
    state: str
    nodes: str
    reason: str


class JobListing(TypedDict):
    jobs: list[JobRow]
    error: str | None


class RunProgram(Request["ProgramOutput | None"]):
    """The reply is None if there is no such program."""

    argv: list[str]
    stdin: str
    env: dict[str, str]
    timeout: float


class ListJobs(Request[JobListing]):
    name: str


def submitted_job(answer: str) -> str | None:
    """The id in the answer of `sbatch --parsable`. A site's submit filter may print lines of its own."""
    ids: list[str] = re.findall(r"^(\d+)(?:;\S+)?$", answer, re.M)
    return ids[-1] if ids else None
