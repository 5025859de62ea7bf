"""Messages between nodes, and the requests that set up their links."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Sequence
from typing import Any, Literal, TypedDict, Union

from ..common.copy_source import Present
from .request import Request
from .sweep import QueueReport, WithScores

# ---- How one node reaches another, and the requests that try it out.

LanRoute = tuple[Literal["lan"], str, int]
"""An address and a port that speaks TLS."""
SshRoute = tuple[Literal["ssh"], list[str], list[str]]
"""The end of ssh's command line, and a command there that joins its stdin and stdout to the listener."""
LocalRoute = tuple[Literal["local"], str]
"""The path of a socket, for nodes that are one machine."""
Route = Union[LanRoute, SshRoute, LocalRoute]


class LinkSettings(TypedDict):
    certificate: str
    """In PEM, with its key. Both ends of a link show it, and trust nothing else."""
    addresses: list[str]
    """The addresses to listen on."""
    timeout: float


class _CanWake(TypedDict, total=False):
    wake: list[str]
    """For a peer, a command that starts it again after the node has restarted."""


class Endpoint(_CanWake):
    """Where a node listens."""

    ports: list[tuple[str, int]]
    lan_trouble: str | None
    socket: str
    bridge: list[str]


class OpenTrialListener(Request[Endpoint], by="peers.trial"):
    """Accepts links and closes them again, until `CloseTrialListener`."""

    settings: LinkSettings


class CloseTrialListener(Request[None], by="peers.trial"):
    pass


class BeginLinkTrial(Request[None], by="peers.trial"):
    """Dials the targets in the background. It tries ssh only for those that nothing else reaches."""

    settings: LinkSettings
    targets: dict[str, list[Route]]


class TrialResult(TypedDict):
    working: list[int]
    """The positions of the routes that led there."""
    errors: list[str]


class GetLinkTrial(Request["dict[str, TrialResult] | None"], by="peers.trial"):
    """Returns the trial's result for each target, or None while it goes on."""


# ---- Requests about a run's peer: the process on each node that balances the sweep while no controller does.

OPEN, OK, FAILED, UNWANTED, OUTSIDE = range(5)
"""The states of a cell. One that is OUTSIDE belongs to a node that has no link to the others."""

CELLS_A_BLOCK = 200


class _Whereabouts(TypedDict, total=False):
    machine: str
    """Equal for nodes that are one machine."""
    wake: list[Route]
    """The logins that start its peer again, if hosts.yaml lets nodes use ssh."""


class RosterEntry(_Whereabouts):
    size: dict[str, Any]
    """The fields of the node's `Capacity`."""
    routes: list[Route]


class Roster(TypedDict):
    members: dict[str, RosterEntry]
    balancers: list[str]
    """The members that may balance, in the order in which they take over."""
    timeout: float
    speeds: dict[str, float]
    given_speeds: dict[str, float]
    priced: list[int]
    """The sweep files that have a cost formula."""


def pack_block(cells: Sequence[tuple[Sequence[Any], Sequence[Any]] | None]) -> bytes:
    """Compresses cells, each given as its `Needs` and `QueuedCell`, or as None if it may not run.

    The block begins with its size.
    """
    packed = zlib.compress(json.dumps(cells, separators=(",", ":")).encode(), 1)
    return len(packed).to_bytes(4, "big") + packed


def pack_states(states: bytes) -> str:
    return base64.b64encode(zlib.compress(states, 1)).decode()


def unpack_states(packed: str) -> bytearray:
    return bytearray(zlib.decompress(base64.b64decode(packed)))


class Secrets(TypedDict):
    """What a peer keeps only in memory, and hands to a node that has restarted."""

    certificate: str
    of_project: dict[str, str]
    of_sweep: dict[str, str]
    """The values of `pass_env`, as hosts.yaml and the sweep files name them."""


class FindPeer(Request["Endpoint | None"], by="peers.daemon"):
    """Where the attached run's peer listens, if one is running with these settings."""

    settings: LinkSettings


class StartPeer(Request[Endpoint], by="peers.daemon"):
    """Replaces the attached run's peer. The round's cells follow as a stream of blocks."""

    round: int
    settings: LinkSettings


class UpdatePeer(Request[None], by="peers.daemon"):
    """Gives the peer what it needs if it has to balance. Without a roster it keeps the one that it has."""

    roster: Roster | None
    states: str
    """One byte for each cell, packed."""


class EndPeer(Request[None], by="peers.daemon"):
    """Ends the run's peer, and returns once it has gone."""

    folder: str
    is_over: bool
    """Whether every cell has its row. The other peers are then told, and the cells that are left are cancelled."""


# ---- What peers say to each other. They name cells only by number, so no message can carry a command.

Epoch = tuple[int, int]
"""A count of take-overs, and minus the balancer's rank to break ties. The higher one is obeyed."""


class _OptionalOrders(WithScores, total=False):
    fetch: list[tuple[int, str, float]]
    """For cells of `add`, the node that has the best copy of the checkpoint, and the seconds of work in it."""
    told: list[str]
    """The kinds of trouble that `notify` has been run for."""


class CellOrders(_OptionalOrders):
    add: list[int]
    hold: list[int]
    drop: list[int]
    cancel: list[int]
    first: list[int]
    """Those of `add` that go ahead of costlier ones."""
    restarted: list[int]
    """Those of `add` that had begun on a node that is now lost."""
    is_first: bool
    """Whether the report must name every cell that the node has."""
    cursor: int
    """How far the balancer has heard of the endings in the node's journal."""


class _OptionalReport(TypedDict, total=False):
    copies: list[tuple[int, float]]
    """The checkpoints that the node can give, each with its seconds of work. Later reports have only new ones."""
    halted: list[int]
    """Those of `ended` that were halted. They count as passed, with a wall time of 0."""
    failures: list[str]
    """What the failed cells of `ended` said, once for each kind."""
    told: list[str]


class NodeReport(_OptionalReport):
    queue: QueueReport
    ended: list[tuple[int, bool, float]]
    """Each cell that has ended for good, whether it passed, and its wall time."""
    cursor: int
    dropped: list[int]
    pinned: list[int]
    """The waiting cells that have a checkpoint here."""


class Ask(TypedDict):
    """May the sender balance?"""

    kind: Literal["ask"]
    sender: str
    rank: int


class Answer(TypedDict):
    """The reply to `Ask`, and to orders that are refused."""

    kind: Literal["answer"]
    is_free: bool
    """False while a controller or another balancer looks after the node."""
    epoch: int


class Order(TypedDict):
    kind: Literal["order"]
    sender: str
    epoch: Epoch
    orders: CellOrders
    passed: list[int]
    """Cells that have newly passed on the balancer's own node, for whoever takes over if it is lost."""
    begun: list[int]
    """All cells that run on the balancer's node, or wait there with a checkpoint."""


class Report(TypedDict):
    kind: Literal["report"]
    report: NodeReport


class RoundOver(TypedDict):
    """The round is over, and every peer exits."""

    kind: Literal["end"]


class CopyRequest(TypedDict):
    """Turns a new link into one for a checkpoint, which the caller offers or asks for."""

    kind: Literal["copy"]
    cell: int
    is_offer: bool


def pause_between_copies(age: float, took: float) -> float:
    """The seconds until a checkpoint is copied again, for a cell of that `age` whose last copy `took` so long.

    A cell can lose a tenth of its time so far, up to five minutes, and copies take a tenth of the time at most.
    """
    return max(min(age / 10, 300), 10 * took)


Message = Union[Ask, Answer, Order, Report, RoundOver]


# ---- Files that nodes pass to each other during one `sync` or `put`. Paths are as in common/copy_frames.py.


class RelayCounts(TypedDict):
    files: int
    """How many files have arrived whole."""
    received: int
    relayed: int
    """The part of `received` that came from other nodes."""
    resumed: int


class RelayState(TypedDict):
    counts: RelayCounts
    settled: dict[str, bool]
    """Whether each file has arrived or was given up, for those that no earlier reply has named."""
    is_pulling: bool
    trouble: str | None
    """Why the last pull ended early."""
    differing: str | None
    """A file that the last pull gave up, because the source has other contents than the controller."""


class OpenRelay(Request[None], by="peers.relay"):
    """Begins a relay of these files and no others. The caller holds the lock of `top`, and has made the folders."""

    top: str
    files: dict[str, tuple[int, int]]
    """The mode and the time, in nanoseconds, of each file that is to arrive. No other node has a say in these."""
    parts: list[str] | None
    """The files that an earlier copy began. With None, what does not arrive whole is removed at the end."""
    silence: float
    """The links close if the controller is silent for this many seconds."""


class ServeRelay(Request[Endpoint], by="peers.relay"):
    """Lets the other nodes read the files, even while they grow."""

    settings: LinkSettings


class StopPull(Request[dict[str, Present]], by="peers.relay"):
    """Stops fetching, and returns what the node has of the files that are not whole."""


class BeginPull(Request[None], by="peers.relay"):
    """Fetches files from another node, in the background."""

    settings: LinkSettings
    routes: list[Route]
    files: dict[str, tuple[int, str]]
    """The offset to go on from, and the SHA-256 that the whole file must have."""


class FeedRelay(Request[RelayState], by="peers.relay"):
    """Writes the stream of frames that follows. The next request of this kind goes on where they stop."""


class WatchRelay(Request[RelayState], by="peers.relay"):
    """Waits a moment for a pull to end."""


class CloseRelay(Request[None], by="peers.relay"):
    pass


class FindSamples(Request[int], by="peers.relay"):
    """Returns how many of these pieces of the project's files the workdir's files have at about the same place."""

    samples: list[tuple[str, int, str]]
    """A path, an offset, and the bytes there in hexadecimal."""
