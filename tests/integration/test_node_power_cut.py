"""A power cut on a node is simulated: files lose their contents, and the journal dates from before the boot.

scripts/site-test cuts the power of an emulated machine.
"""

import os

from support import processes
from support.sweeps import journal, pools
from support.waiting import wait_until


def shorten(path, size=0):
    written = path.stat()
    os.truncate(path, size)
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))


def restart(fleet):
    """Kills the pool, and returns the run's folder on the node."""
    processes.kill(killed := pools(fleet))
    wait_until(lambda: not any(map(processes.is_alive, killed)))
    folder = journal(fleet, "a").parent
    for path in folder.glob("*.json*"):
        os.utime(path, (1, 1))
    return folder


def test_cells_whose_files_were_damaged_run_again(fleet, trace):
    fleet.add_nodes(a=1)
    # The pauses keep each output's time apart from those of the other cells.
    work = f"sleep 0.05; echo data | tee {{out}}/f > raw/$i; sleep 0.05; [ $i != 4 ] || {trace.gate()}"
    fleet.run("scatter", "--detach", "--configs", trace.sweep(5, work, outputs=["raw"]))
    trace.wait_for("start", 5)
    folder = restart(fleet)
    for pattern, size in ("attempts/0-*/f", 2), ("attempts/1-*.log", 0), ("code-*/raw/2", 0):
        (path,) = folder.glob(pattern)
        shorten(path, size)
    (kept,) = folder.glob("attempts/3-*/f")
    kept.with_name("empty").touch()  # An empty file is no damage while the folder has its recorded size.
    trace.open()
    fleet.run("watch")
    trace.assert_complete(5)
    assert trace.starts() == {0: 2, 1: 2, 2: 2, 3: 1, 4: 2}
    run = fleet.root / "results/latest"
    assert [path.read_text() for path in (*run.glob("cells/*/f"), *run.glob("outputs/raw/*"))] == [
        "data\n"
    ] * 10


def test_a_file_that_was_shortened_after_the_last_cell_is_made_again(fleet, trace):
    fleet.add_nodes(a=1)
    fleet.run("scatter", "--detach", "--configs", trace.sweep(2, "echo data > {out}/f"))
    trace.wait_for("end", 2)
    fleet.assert_no_processes()
    (path,) = restart(fleet).glob("attempts/1-*/f")
    shorten(path, 2)
    fleet.run("watch")
    trace.assert_complete(2)
    assert trace.starts() == {0: 1, 1: 2}
    assert [path.read_text() for path in fleet.root.glob("results/latest/cells/*/f")] == ["data\n"] * 2


def test_files_that_a_finished_sweep_has_left_empty_are_no_damage(fleet, trace):
    fleet.add_nodes(a=1)
    fleet.run("scatter", "--detach", "--configs", trace.sweep(2, "touch {out}/f raw/$i", outputs=["raw"]))
    trace.wait_for("end", 2)
    fleet.assert_no_processes()
    restart(fleet)
    fleet.run("collect")
    trace.assert_complete(2)
    assert len(list(fleet.root.glob("results/latest/outputs/raw/*"))) == 2


def test_code_that_was_cut_short_is_sent_again(fleet, trace):
    fleet.add_nodes(a=1)
    fleet.write("work.sh", "true\necho data > $1/f\n")
    fleet.run("scatter", "--detach", "--configs", trace.sweep(2, f"{trace.gate()}; sh work.sh {{out}}"))
    trace.wait_for("start", 1)
    (script,) = restart(fleet).glob("code-*/work.sh")
    shorten(script, 5)
    trace.open()
    fleet.run("watch")
    trace.assert_complete(2)
    assert [path.read_text() for path in fleet.root.glob("results/latest/cells/*/f")] == ["data\n"] * 2
