"""A fixed list of cells that a scheduler runs as one task: a journal of its own, and a pool in the foreground."""

from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

from ...common import processes
from ...protocol.sweep.journal import Add, RoundSettings, read_queued_cell
from ..reservations import Reservations
from .journal import Journal
from .pool import Pool


def write_batch(folder: str, settings: RoundSettings, cells: Iterable[Sequence[Any]]) -> None:
    """`cells` are queued cells as they come out of JSON."""
    adds: list[Add] = [("add", *read_queued_cell(fields)) for fields in cells]
    os.makedirs(os.path.join(folder, "attempts"))
    journal = Journal(folder)
    try:
        journal.append([("round", settings), *adds])
    finally:
        journal.close()


def main() -> None:
    """The arguments are the folder and the node's name. Dask adds the folder of the reservations to share."""
    folder, node, *shared = sys.argv[1:]
    journal = Journal(folder)
    journal.catch_up()
    journal.lose_running("its task was interrupted")
    settings = journal.latest_round.copy()
    settings.update({"node": node, "values": {**settings["values"], "node": node}})
    journal.append([("round", settings)])
    if shared:
        # Dask's worker holds the other end of stdin, so the cell ends when that worker does.
        Pool(folder, Reservations(node, shared[0]), processes.new_mark(), parent_pipe=0).run()
    else:
        with tempfile.TemporaryDirectory() as private:
            Pool(folder, Reservations(node, private), processes.new_mark()).run()
