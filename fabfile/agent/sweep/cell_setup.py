"""The placeholders' values, the environment and the working folder of a cell that is about to start."""

from __future__ import annotations

import os
from typing import NamedTuple

from ...common.environment import extended, fill_variable
from ...common.gpu_variables import gpu_variables
from ...protocol.sweep.journal import QueuedCell
from ...scheduling.allocate import Allocation
from .journal import Journal, attempt_path

_THREAD_VARIABLES = (
    *("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"),
    *("BLIS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS"),
)


class CellSetup(NamedTuple):
    values: dict[str, str]
    env: dict[str, str]
    cwd: str


class CellSetups:
    """A pool has one of these."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # Python would hold back what a cell prints to a pipe, and lose it when the cell is ended.
        self._inherited = {"PYTHONUNBUFFERED": "1", **os.environ}

    def of(self, queued: QueuedCell, attempt: str, allocation: Allocation) -> CellSetup:
        settings = self._journal.rounds[queued.round]
        config = self._journal.file_settings(queued)
        out = attempt_path(self._journal.folder, attempt)
        values = {**settings["values"], "out": out, "slot": str(allocation.slots[0]), **queued.values}
        env = extended(self._inherited, settings["env"])
        for variable, parts in config["env"].items():
            env[variable] = fill_variable(variable, parts, values, env)
        threads = max(1, settings["cores"] * queued.slots // settings["slots"])
        for variable in _THREAD_VARIABLES:
            env.setdefault(variable, env.get("OMP_NUM_THREADS", str(threads)).partition(",")[0])
        if allocation.gpus:
            env.update(gpu_variables(allocation.gpus, env))
        cwd = env["PWD"] = os.path.normpath(os.path.join(settings["code"], config["cwd"]))
        return CellSetup(values, env, cwd)
