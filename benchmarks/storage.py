"""What included data costs on a node, and in the run's folder."""

import os
from pathlib import Path

from .measure import Scoreboard
from .rig import rig

_FILES, _FILE_BYTES = 200, 10**6


def _bytes_below(folder: Path) -> int:
    files = (path.lstat() for path in folder.rglob("*"))
    return sum({info.st_ino: info.st_blocks * 512 for info in files}.values())


def included_data(board: Scoreboard) -> None:
    total = _FILES * _FILE_BYTES
    with rig() as fleet:
        (node,) = fleet.grow(1)
        for number in range(_FILES):
            fleet.write(f"data/{number}.bin", os.urandom(_FILE_BYTES))
        fleet.write("sweep.yaml", {"command": "cat data/* | wc -c"})
        for _ in range(2):
            fleet.fabfleet("scatter", "--configs", "sweep.yaml")
            assert [row["result"] for row in fleet.rows()] == [total]
        on_node, in_runs = _bytes_below(fleet.workdir(node)), _bytes_below(fleet.root / "results")
    board.at_most("a node's disk after two sweeps ÷ their 200 MB of data", on_node / total, 1.05)
    board.at_most("the two run folders ÷ that data", in_runs / total, 0.01)
