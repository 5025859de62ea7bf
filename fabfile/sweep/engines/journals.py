"""Calls on a run's journals through a node's agent. The ssh and Slurm engines share them."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from ...transport.agent_client import AgentClient
from ..outputs import Outputs
from ..store import Store
from .base import Engine, LogPiece

_FOLLOW_PAUSE = 0.3


def probe(engine: Engine, store: Store, agent: AgentClient, source: str) -> None:
    found = agent.untyped_call(
        "sweep.status.progress", folder=store.remote_folder(source), cursors=store.cursors.get(source, {})
    )
    with store.lock:
        engine.running += found["running"]
        engine.uncollected += found["ended"]


def clean(store: Store, outputs: Outputs, agent: AgentClient, source: str, force: bool, dry_run: bool) -> int:
    known = {"cursors": store.cursors.get(source, {}), "outputs": outputs.known(source)}
    return int(
        agent.untyped_call(
            "sweep.status.clean", folder=store.remote_folder(source), force=force, dry_run=dry_run, **known
        )
    )


def read_logs(
    store: Store, agent: AgentClient, source: str, cell: int | None, most: int | None
) -> tuple[list[LogPiece], bool]:
    """What is new in the logs there, and whether a pool is still at work."""
    pieces: list[LogPiece] = []

    def take(frame: Any) -> None:
        pieces.append((*pieces[-1][:2], frame) if isinstance(frame, bytes) else (frame[0], frame[1], b""))

    arguments = {"folder": store.remote_folder(source), "cell": cell, "most": most}
    return pieces, agent.untyped_stream("sweep.status.follow", arguments, on_frame=take)


def follow_logs(read: Callable[[], tuple[list[LogPiece], bool]], follow: bool) -> Iterator[LogPiece]:
    while True:
        pieces, goes_on = read()
        yield from pieces
        is_through = any(not attempt for _, attempt, _ in pieces)
        if is_through or not (follow and goes_on):
            return
        time.sleep(_FOLLOW_PAUSE)
