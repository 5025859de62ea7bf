"""Requests that run Slurm's programs on the machine that submits jobs."""

from __future__ import annotations

import re
from typing import TypedDict

from ..request import Request

CLUSTER_VARIABLE = "SLURM_CLUSTERS"
"""Slurm's programs all take it for --clusters. In a request, an empty value means this machine's own cluster."""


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
    cluster: str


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
    cluster: str


class GetDefaultClusters(Request[list[str]]):
    """Those that the environment names for a job without --clusters."""


def is_unanswered(words: str) -> bool:
    """Whether a program failed because Slurm's controller was silent, and not because it said no."""
    return bool(re.search(r"timed out|Unable to contact|gave no answer|Zero Bytes", words))


def submitted_job(answer: str) -> tuple[str, str] | None:
    """The id and the cluster in the answer of `sbatch --parsable`. A site's filter may print lines of its own."""
    found: list[tuple[str, str]] = re.findall(r"^(\d+)(?:;(\S+))?$", answer, re.M)
    return found[-1] if found else None
