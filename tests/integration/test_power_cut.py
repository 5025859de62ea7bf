"""A power cut on the controller is simulated: files lose their contents, and the boot's id changes."""

import json
import os
import shutil
import sys
import time

import pytest


@pytest.fixture
def run(fleet, trace):
    fleet.add_nodes(a=2)
    work = "echo data $i | tee {out}/f > raw/$i; [ $i != 1 ] || (mkdir {out}/d; seq 9999 > {out}/d/big)"
    fleet.run("scatter", "--configs", trace.sweep(5, work, outputs=["raw"]))
    return fleet.root / "results/latest"


def restart(run):
    mark = run / "state/unflushed.json"
    mark.write_text(json.dumps(json.loads(mark.read_text()) | {"boot": "an earlier one"}))


def lose_contents(path):
    written = path.stat()
    path.write_text("")
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))


def contents(run):
    paths = [*run.glob("cells/**/*"), *run.glob("outputs/**/*"), run / "results.jsonl"]
    return {path: path.read_bytes() for path in paths if path.is_file()}


@pytest.mark.parametrize("task", ["collect", "watch", "resume"])
def test_files_that_never_reached_the_disk_are_fetched_again(fleet, trace, run, task):
    before, written = contents(run), (run / "cells").stat().st_mtime
    for path in "cells/c0/f", "cells/c1/d/big", "outputs/raw/3", "results.jsonl":
        lose_contents(run / path)
    shutil.rmtree(run / "cells/c2")
    os.utime(run / "cells", (written, written))
    restart(run)
    assert "3 of its cells and 1 of its outputs" in fleet.run(task).stderr
    assert contents(run) == before
    assert trace.starts() == dict.fromkeys(range(5), 1)
    fleet.run("clean")
    assert not (run / "state/unflushed.json").exists()


def test_a_damaged_row_is_withdrawn_and_runs_again_if_its_node_has_lost_it_too(fleet, trace, run):
    lose_contents(run / "cells/c0/f")
    restart(run)
    shutil.rmtree(fleet.workdir("a") / ".fabfleet/runs")
    assert "not collected" not in fleet.run("collect").text
    assert [row["name"] for row in fleet.rows()] == ["c1", "c2", "c3", "c4"]
    fleet.run("resume")
    trace.assert_complete(5)
    assert (run / "cells/c0/f").read_text() == "data 0\n" and trace.starts().total() == 6


def test_a_restart_leaves_the_users_own_changes_alone(fleet, run):
    (run / "cells/c0/f").write_text("")
    (run / "cells/c1/d/big").unlink()
    (run / "outputs/raw/3").unlink()
    shutil.rmtree(run / "cells/c2")
    for path in "cells/c0/f", "cells/c1/d", "outputs/raw", "cells":
        os.utime(run / path, (time.time() + 600,) * 2)
    before = contents(run)
    restart(run)
    assert "went down" not in fleet.run("collect").stderr
    assert contents(run) == before


def test_on_dask_files_are_flushed_since_they_cannot_be_fetched_again(lan):
    lan.add_node("n1", python=sys.executable)
    lan.write("s.yaml", {"command": "echo 1"})
    lan.run("scatter", "--configs", "s.yaml", "--engine", "dask")
    assert (lan.root / "results/latest/cells/s/fabfleet.log").exists()
    assert not (lan.root / "results/latest/state/unflushed.json").exists()
