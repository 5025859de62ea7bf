"""Messages about a node itself: its settings, resources, GPUs, load and health."""

from __future__ import annotations

from typing import Literal, NamedTuple, TypedDict

from ..common.process_table import Identity
from .request import Request

# ---- What a node's tools say of its GPUs. What a tool does not tell is None.


class GpuProcess(TypedDict):
    pid: int
    user: str | None
    """None for a process that cannot be seen from here, such as one in another container."""
    memory_mb: int | None
    is_graphics: bool
    """Whether it draws, as a desktop's programs do. Many of those compute a little too."""


class Gpu(TypedDict):
    id: str
    """The tool's index, or the UUID of a MIG device."""
    uuid: str | None
    vendor: Literal["nvidia", "amd"]
    name: str
    parent: str | None
    """For a MIG device, the id of the GPU that it is part of."""
    memory_mb: int | None
    used_mb: int | None
    use_percent: int | None
    processes: list[GpuProcess] | None


# ---- Questions about a node itself.


class NodeFacts(TypedDict):
    busy: int
    closed: str | None
    """Why it starts no cell: it is drained, or outside its hours."""
    waiting: list[str]
    """Why the cells that are queued there do not start."""
    load: float
    memory_mb: int | None
    memory_free_mb: int | None
    disk_free_mb: int
    gpus: list[str]
    """The names of the GPUs."""
    devices: list[Gpu]
    has_python: bool


class GetFacts(Request[NodeFacts], by="facts"):
    pass


class GetLoginAddress(Request["str | None"], by="facts"):
    """The address at which this login arrived."""


class HasProgram(Request[bool], by="facts"):
    name: str


# ---- What is loading a node.


class TopProcess(TypedDict):
    pid: int
    user: str
    cpu_percent: int
    """Its use of the processor, where 100 is one core."""
    memory_mb: int
    program: str


class GetTop(Request[list[TopProcess]], by="top"):
    """The processes that use the most CPU now, and then the largest."""


# ---- What the controller and the agent tell each other before the first request.

VERSION = 2
"""The version of the requests and their replies. The untyped ones of fabfleet 0.1 count as 1."""

STALL_FACTOR = 4
"""A process that may only be waiting for a slow disk is given this many times the usual timeout."""


class Sharing(TypedDict, total=False):
    """How a node shares its machine with other nodes and other people."""

    inventory: str
    """An id that all nodes of one hosts.yaml share."""
    memory: int
    """In MiB. Without it the node has all of the machine's."""
    shared: bool
    take_busy_gpus: bool
    hours: list[str]
    """When cells may start, each as HH:MM-HH:MM."""


class NodeSettings(Sharing):
    alias: str
    workdir: str
    project: str
    """The project's folder on the controller."""
    python: str
    env: dict[str, str]
    passed: dict[str, str]
    """The values of `pass_env`, which must never reach a file or a command line."""
    gpus: list[str]
    environment_place: str
    """Where environments are kept: "home" or "workdir". It is empty for a project without one."""
    timeout: float
    """After this many seconds without a sign of life, a process counts as frozen."""


class Hello(TypedDict):
    version: int
    python: str
    workdir: str
    cores: int
    memory: int
    """In MiB."""
    has_python: bool
    """True if the agent itself runs under the node's `python`. False leaves the question open."""


# ---- What work needs of a machine, what it holds, and what a node offers. Memory is in MiB throughout.

GPUS_IN_USE = "GPUs are in use: "
"""Begins what a pool says while its cells wait for GPUs that others use."""


class Resources(NamedTuple):
    slots: int = 1
    memory: int = 0
    """In MiB, or 0 if it is not declared."""
    gpus: float = 0
    """A number of devices or, below 1, a share of one."""


class NodeSize(Sharing):
    slots: int
    gpus: list[str]


class Holding(TypedDict, total=False):
    """One process that a pool or gang has started, and what that process occupies."""

    process: Identity | None
    slots: list[int]
    memory: int
    gpus: list[str]
    gpu_share: float
    """The share of its one GPU, if it does not have all of it."""
    attempt: str
    cwd: str
    """For a cell, the id of its attempt, and the folder in which that was started."""


def memory_text(memory: float) -> str:
    """As a user would write it."""
    return f"{round(memory / 1024, 1):g}G" if memory >= 1024 else f"{memory:.0f}M"


# ---- What `doctor` asks one node.


class Checkup(TypedDict):
    python: str | None
    """The version of the Python that commands get, if that runs."""
    workdir_problem: str | None
    free_bytes: int
    owns_lan_ip: bool
    gpus: list[str]
    cpu_score: float


class GetTime(Request[float], by="health.checkup"):
    """The node's clock, in seconds since the epoch."""


class RunCheckup(Request[Checkup], by="health.checkup"):
    lan_ip: str | None


# ---- Measuring the link from one node to another.


class Measurement(TypedDict, total=False):
    """Both figures, or an error."""

    latency_ms: float
    throughput_mbit: float
    error: str


class Listen(Request[int], by="health.checkup"):
    """Serves callers that know `token`, until the login ends. The reply is the port."""

    address: str
    token: str


class MeasureLink(Request[Measurement], by="health.checkup"):
    address: str
    port: int
    token: str


# ---- Lets work that is left running on a node outlive the login that started it.


class Survival(TypedDict):
    obstacle: str | None
    """Why the work will end at logout all the same, and what would help."""
    began_lingering: bool
    """Whether systemd was told just now to keep the user's service manager running."""


class EndWhenIdle(Request[None], by="session"):
    """From now on the agent exits if no request comes for so long. Otherwise it outlasts a cut link by minutes."""

    seconds: float


class OutliveLogin(Request[Survival], by="health.logout"):
    """Lets all that this agent detaches from now on outlive the login. It may be repeated."""

    only_try: bool
    """Changes nothing that lasts longer than this agent."""


class SetDrained(Request[int], by="availability"):
    """Drains the node, or ends that. Returns how many slots are still busy there."""

    drained: bool


class EvictCells(Request[list[str]], by="sweep.stopping"):
    """Ends the running cells of a drained node, and queues them again. Returns an id of a run for each of them."""
