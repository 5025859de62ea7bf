"""How one node reaches another, and the requests that try it out."""

from __future__ import annotations

from typing import Literal, TypedDict, Union

from ..request import Request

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
    """A port is opened on each."""
    timeout: float


class Endpoint(TypedDict):
    """Where a node listens."""

    ports: list[tuple[str, int]]
    lan_trouble: str | None
    socket: str
    bridge: list[str]


class OpenTrialListener(Request[Endpoint]):
    """Accepts links and closes them again, until `CloseTrialListener`."""

    settings: LinkSettings


class CloseTrialListener(Request[None]):
    pass


class BeginLinkTrial(Request[None]):
    """Dials the targets in the background. It tries ssh only for those that nothing else reaches."""

    settings: LinkSettings
    targets: dict[str, list[Route]]


class TrialResult(TypedDict):
    working: list[int]
    """The positions of the routes that led there."""
    errors: list[str]


class GetLinkTrial(Request["dict[str, TrialResult] | None"]):
    """Returns None while the trial goes on."""
