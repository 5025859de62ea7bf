"""Files that nodes pass to each other during one `sync` or `put`. Paths are as in common/copy_source.py."""

from __future__ import annotations

from typing import TypedDict

from ...common.copy_source import Present
from ..request import Request
from .links import Endpoint, LinkSettings, Route

PACKED = b"Z"
"""The first byte of a frame that holds another, compressed."""


class Counts(TypedDict):
    files: int
    """How many have arrived whole."""
    received: int
    relayed: int
    """The part of `received` that came from other nodes."""
    resumed: int


class RelayState(TypedDict):
    counts: Counts
    settled: dict[str, bool]
    """Whether each file has arrived or was given up, for those that no earlier reply has named."""
    is_pulling: bool
    trouble: str | None
    """Why the last pull ended early."""
    differing: str | None
    """A file that the last pull gave up, because the source has other contents than the controller."""


class OpenRelay(Request[None]):
    """The caller holds the lock of `top`, and has made the folders. The node serves these files and no others."""

    top: str
    files: dict[str, tuple[int, int]]
    """The mode and the time, in nanoseconds, of each file that is to arrive."""
    parts: list[str] | None
    """The files that an earlier copy began. With None, what does not arrive whole is removed at the end."""
    lease: float
    """The links close if the controller is silent for this many seconds."""


class ServeRelay(Request[Endpoint]):
    """Lets the other nodes read the files, even while they grow."""

    settings: LinkSettings


class StopPull(Request[dict[str, Present]]):
    """Returns what the node has of the files that are not whole."""


class BeginPull(Request[None]):
    """Fetches files from another node, in the background."""

    settings: LinkSettings
    routes: list[Route]
    files: dict[str, tuple[int, str]]
    """The offset to go on from, and the SHA-256 that the whole file must have."""


class FeedRelay(Request[RelayState]):
    """Frames from the controller follow, as a stream. The next request of this kind goes on where they stop."""


class WatchRelay(Request[RelayState]):
    """Waits a moment for a pull to end."""


class CloseRelay(Request[None]):
    pass


class FindSamples(Request[int]):
    """Returns how many of these pieces of the project's files the workdir's files have at about the same place."""

    samples: list[tuple[str, int, str]]
    """A path, an offset, and the bytes there in hexadecimal."""
