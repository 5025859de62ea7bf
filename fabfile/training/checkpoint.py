"""Copies rank 0's checkpoint to a job's other nodes, through the controller's logins."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..common.files import read_chunks
from ..common.wire import Wire
from ..errors import NodeError
from ..protocol.gang.job import (
    BeginCheckpoint,
    ListCheckpoint,
    ReceiveCheckpoint,
    SendCheckpoint,
    present_on_all,
)
from ..transport.sessions import SessionPool


def spread_checkpoint(sessions: SessionPool, run: str, source: str, scratch: Path) -> None:
    """It is fetched once, into a file in `scratch`, without the files that every node has already."""
    targets = [alias for alias in sessions.nodes if alias != source]
    if not targets:
        return
    try:
        entries = sessions.on_all(lambda agent: agent.call(ListCheckpoint(run=run)), [source])[source]
        answers = sessions.on_all(
            lambda agent: agent.call(BeginCheckpoint(run=run, entries=entries)), targets
        )
        request = SendCheckpoint(run=run, entries=entries, present=present_on_all(list(answers.values())))
        with tempfile.NamedTemporaryFile(dir=scratch) as file:
            spool = Wire(bytes, lambda data: file.writelines([data]))
            sessions.on_all(lambda agent: agent.stream(request, spool.send_bytes), [source])
            spool.send_stream(())
            file.flush()
            sessions.on_all(lambda agent: agent.call(ReceiveCheckpoint(), send=_frames(file.name)), targets)
    except (NodeError, OSError) as error:
        raise NodeError(f"rank 0's checkpoint could not be copied: {error}") from None


def _frames(path: str) -> Iterator[bytes]:
    chunks = read_chunks(path)
    return Wire(lambda: next(chunks, b""), lambda _: None).receive_stream()
