"""A fixed list of cells that a scheduler runs as one task: a journal of its own, and a pool in the foreground."""

from __future__ import annotations

import os
import sys
import tempfile
from typing import Any

from ...common import processes
from ..reservations import Reservations
from ..session import core_count
from .journal import Journal
from .pool import Pool


def write_batch(folder: str, settings: dict[str, Any], tickets: list[list[Any]]) -> None:
    os.makedirs(os.path.join(folder, "attempts"))
    journal = Journal(folder)
    try:
        journal.append([["round", settings], *(["add", *ticket] for ticket in tickets)])
    finally:
        journal.close()


def main() -> None:
    """Arguments: the folder and the node's name; under Dask also the folder of the ledger to share."""
    folder, node, *shared = sys.argv[1:]
    journal = Journal(folder)
    journal.catch_up()
    journal.lose_running("its task was interrupted")
    settings = journal.rounds[max(journal.rounds)]
    here = {"node": node, "values": {**settings["values"], "node": node}}
    journal.append([["round", {"cores": core_count(), **settings, **here}]])
    if shared:
        # Dask's worker holds the other end of stdin, so the cell ends when that worker does.
        Pool(folder, Reservations(node, shared[0]), processes.new_mark(), lifeline=0).run()
    else:
        with tempfile.TemporaryDirectory() as private:
            Pool(folder, Reservations(node, private), processes.new_mark()).run()
