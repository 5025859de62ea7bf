"""Planning time, and the peak memory of the controller and of a node's pool."""

from support.sweeps import pools

from .measure import Entry, Scoreboard
from .rig import Rig, proc_figure, rig, while_running

_MACS = [6, 6, 4, 4, 4, 4, 4, 3, 3, 3, 3, 3, 3, 3, 3, 2, 2, 2]


def _peaks(fleet: Rig, sweep: str, cells: int) -> tuple[float, float]:
    """In MB: the controller's, and the largest pool's."""
    fleet.forget_runs()
    running = fleet.begin("scatter", "--configs", sweep)
    controller = pool = 0
    known: list[int] = []
    for pid in while_running(running, 0.05):
        controller = max(controller, proc_figure(pid, "VmHWM"))
        known = known if len(known) == min(cells, len(fleet.servers)) else pools(fleet)
        pool = max([pool, *(proc_figure(each, "VmHWM") for each in known)])
    running.finish()
    fleet.assert_all_ok(cells)
    assert controller and pool, "a process was missed"
    return controller * 1024 / 1e6, pool * 1024 / 1e6


def large_runs(board: Scoreboard) -> None:
    with rig() as fleet:
        fleet.grow(4, slots=2)
        for count in (10_000, 100_000):
            grid = {"N": {"range": [1, count // 100 + 1]}, "p": {"range": [1, 101]}}
            fleet.write(
                f"{count}.yaml", {"command": "true {N} {p} {seed}", "cost": "N * p**1.5", "grid": grid}
            )
        # It sleeps so that its pool lives long enough to be measured.
        fleet.write("quiet.yaml", {"command": "echo one line; sleep 3"})
        fleet.write("loud.yaml", {"command": "yes a line of a very long log | head -c 1000000000"})
        fleet.write("macs.yaml", {"nodes": {f"mac{at}": slots for at, slots in enumerate(_MACS)}})
        words = "scatter", "--plan", "--inventory", "macs.yaml", "--configs", "100000.yaml"
        entries = {"100,000 cells on 18 nodes": Entry(lambda: fleet.fabfleet(*words), fleet.forget_runs)}
        (planning,) = board.race("scatter --plan", entries).values()
        sweeps = {
            "10,000 cells": ("10000.yaml", 10_000),
            "100,000 cells": ("100000.yaml", 100_000),
            "a cell that prints a line": ("quiet.yaml", 1),
            "a cell that prints 1 GB": ("loud.yaml", 1),
        }
        peaks = {name: _peaks(fleet, *sweep) for name, sweep in sweeps.items()}
        assert (fleet.root / "results/latest/cells/loud/fabfleet.log").stat().st_size == 10**9
    board.at_most("Planning 100,000 cells, s", planning, 5)
    for side, (who, limit) in enumerate({"controller": 300, "pool": 50}.items()):
        small, large, quiet, loud = board.show(
            f"Peak memory of the {who}", {name: [peak[side]] for name, peak in peaks.items()}, "MB"
        ).values()
        board.at_most(f"The {who} with 100,000 cells, MB", large, limit)
        board.at_most(f"The {who}: memory with 100,000 cells ÷ with 10,000", large / small, 10)
        board.at_most(f"The {who} when a cell prints 1 GB, MB", loud, limit)
        board.at_most(f"The {who}: memory when a cell prints 1 GB ÷ a line", loud / quiet, 1.1)
