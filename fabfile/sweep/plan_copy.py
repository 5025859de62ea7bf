"""Gives each node a copy of the round's plan, from which recovery.py can rebuild the run's folder."""

from __future__ import annotations

import hashlib
import threading
import zlib

from ..common.files import read_chunks
from ..protocol.sweep.recovery import FORMAT, Description, KeepPlan
from ..transport.agent_client import AgentClient
from .store import Store


class PlanCopy:
    """Make it on the thread that owns the store. Any thread may then send it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._total = sum(not cell.retired for cell in store.cells)
        self._dropped = sorted(store.dropped.cells)
        self._packed: list[bytes] = []
        self._packing = threading.Lock()

    def send(self, agent: AgentClient, source: str) -> None:
        run = self._store.run
        if run.info.get("executor"):  # its plan grows, so a recovery goes by the journals
            return
        with self._packing:
            if not self._packed:
                gzip = zlib.compressobj(1, wbits=31)
                self._packed = [*map(gzip.compress, read_chunks(str(run.state / "plan.jsonl"))), gzip.flush()]
        description = Description(
            format=FORMAT,
            name=run.name,
            created=run.info["created"],
            round=self._store.round,
            total=self._total,
            nodes=list(run.info["nodes"]),
            digest=hashlib.sha256(b"".join(self._packed)).hexdigest(),
            mappings=run.info.get("mappings", {}),
            dropped=self._dropped,
        )
        agent.call(
            KeepPlan(folder=self._store.remote_folder(source), description=description), send=self._packed
        )
