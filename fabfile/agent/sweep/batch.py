"""A fixed list of cells that a scheduler runs as one task: a journal of its own, and a pool in the foreground."""

from __future__ import annotations

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from ...common import processes
from ...common.files import read_json
from ...protocol.sweep.journal import RoundSettings, add_event, read_queued_cell
from ..reservations import Reservation, Reservations
from .journal import Journal
from .pool import Pool

KEPT = "FABFLEET_KEPT_"
"""It marks a copy of a variable. What starts Python, such as pyenv's shim, may change the variable itself."""
DROPPED_FILE = "dropped.json"
"""It lists the cells that a task must skip or end."""


class _TaskPool(Pool):
    def _turn(self, entry: Reservation) -> bool:
        journal = self._journal
        dropped = journal.among(read_json(os.path.join(journal.folder, DROPPED_FILE), ()))
        if cells := [cell for cell in dropped if cell not in journal.cancelled]:
            with contextlib.suppress(OSError):
                journal.append([("cancel", cells)])
        return super()._turn(entry)


def write_batch(folder: str, settings: RoundSettings, cells: Iterable[Sequence[Any]]) -> None:
    """`cells` are queued cells as they come out of JSON."""
    adds = [add_event(read_queued_cell(fields)) for fields in cells]
    os.makedirs(os.path.join(folder, "attempts"))
    journal = Journal(folder)
    try:
        journal.append([("round", settings), *adds])
    finally:
        journal.close()


def begin_batch(folder: str, node: str) -> None:
    journal = Journal(folder)
    journal.catch_up()
    journal.lose_running("its task was interrupted")
    settings = journal.latest_round.copy()
    settings.update({"node": node, "values": {**settings["values"], "node": node}})
    journal.append([("round", settings)])
    journal.close()


def main() -> None:
    """The arguments are the folder and the node's name. Dask adds the folder of the reservations to share."""
    folder, node, *shared = sys.argv[1:]
    begin_batch(folder, node)
    for name in [name for name in os.environ if name.startswith(KEPT)]:
        os.environ[name.removeprefix(KEPT)] = os.environ.pop(name)
    if shared:
        # Dask's worker holds the other end of stdin, so the cell ends when that worker does.
        Pool(folder, Reservations(node, shared[0]), processes.new_mark(), parent_pipe=0).run()
    else:
        with tempfile.TemporaryDirectory() as private:
            _TaskPool(folder, Reservations(node, private), processes.new_mark()).run()
