"""Free ports on nodes."""

from __future__ import annotations

from ..errors import NodeError
from ..protocol.gang.network import ReservePort
from ..transport.sessions import SessionPool


def free_port(sessions: SessionPool, alias: str, start: int) -> int:
    """The first free TCP port there from `start` on, and another each time."""
    try:
        return sessions.call(alias, ReservePort(start=start))
    except NodeError as error:
        raise type(error)(f"{alias}: {error}") from None
