"""What `bisect` asks of the machine that submits its trials to Slurm."""

from __future__ import annotations

from typing import Literal, TypedDict

from ..request import Request, StreamingRequest

Status = Literal["pass", "fail", "hang", "interrupted", "refused"]


class SlurmNode(TypedDict):
    address: str
    has_gpus: bool
    trouble: str | None
    """Why it takes no jobs."""


class TrialSpec(TypedDict):
    name: str
    """The job's name, which no other job has. Each task prints it with its job's id as it starts."""
    argv: list[str]
    """The arguments for srun."""
    env: dict[str, str]
    cwd: str
    nodes: list[str]
    timeout: float
    as_step: bool
    """Whether it runs inside the caller's own allocation."""


class TrialProgress(TypedDict, total=False):
    """Either srun's output, or the job's id and why it waits in the queue."""

    lines: list[str]
    job: str
    queued: str


class TrialOutcome(TypedDict):
    status: Status
    reason: str
    queued_s: float


class ListNodes(Request["dict[str, SlurmNode]"]):
    """Those of the nodes that Slurm knows, in its order."""

    nodelist: str
    cluster: str | None


class GetAllocation(Request["str | None"]):
    """The node list of the job that the caller is working in, if there is one on that cluster."""

    cluster: str | None


class FindFolder(Request[str]):
    """The first of these that exists, or else the home folder."""

    folders: list[str]


class RunTrial(StreamingRequest[TrialOutcome, TrialProgress]):
    """Closing the channel ends the job."""

    spec: TrialSpec
    cluster: str | None
