"""The pools that a Dask worker's threads start. One that has warm workers is kept for the next task."""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import time
from collections.abc import Callable

from ...protocol.sweep.passed import VARIABLE
from ..programs import program
from .warm_batches import IDLE_SECONDS


class DaskPools:
    def __init__(self) -> None:
        self._idle: list[tuple[float, subprocess.Popen[bytes]]] = []

    def run(
        self,
        folder: str,
        node: str,
        shared: str,
        passed: dict[str, str],
        *,
        warm: bool,
        is_wanted: Callable[[], bool],
    ) -> tuple[int, str]:
        """Runs a batch for as long as it is wanted. Returns its pool's exit status and complaint."""
        pool = self._reuse(folder) if warm else None
        # common/children.py changes the current folder, which a thread inside Dask's process must not do.
        pool = pool or subprocess.Popen(
            program("sweep.warm_batches" if warm else "sweep.batch", folder, node, shared),
            env={**os.environ, VARIABLE: json.dumps(passed)} if passed else None,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        assert pool.stdout and pool.stderr
        while is_wanted():
            if ready := select.select([pool.stdout, pool.stderr], [], [], 0.2)[0]:
                if pool.stdout in ready and pool.stdout.read(1):
                    self._idle.append((time.monotonic(), pool))
                    return 0, ""
                break  # it has ended, or is about to
        complaint = pool.communicate()[1]
        return pool.returncode, complaint.decode(errors="replace").strip()

    def _reuse(self, folder: str) -> subprocess.Popen[bytes] | None:
        while True:
            try:
                since, pool = self._idle.pop()
            except IndexError:
                return None
            assert pool.stdin
            if time.monotonic() - since < IDLE_SECONDS / 2:
                with contextlib.suppress(BrokenPipeError):
                    os.write(pool.stdin.fileno(), json.dumps(folder).encode())
                    return pool
            pool.communicate()

    def close(self) -> bool:
        """Tells the idle pools to exit, and says whether all have. It never waits."""
        for _, pool in self._idle:
            for pipe in filter(None, (pool.stdin, pool.stdout, pool.stderr)):
                pipe.close()
        return all(pool.poll() is not None for _, pool in self._idle)
