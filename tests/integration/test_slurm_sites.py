"""Sweeps on real Slurm sites with limits, several clusters and environments of their own."""

import json
import os

import pytest

from support.slurm_accounting import SlurmSite
from support.sweeps import Trace
from support.waiting import wait_until

SCATTER = ["scatter", "--engine", "slurm", "--configs"]


def test_cells_are_packed_into_as_many_tasks_as_max_submit_jobs_leaves(lan, start_slurm):
    trace, slurm = Trace(lan), start_slurm("n1", kind=SlurmSite)
    slurm.limit(6)
    slurm.submit("sleep 600", "--hold")
    sweeps = [
        trace.sweep([{"i": i} for i in numbers], trace.gate(), name)
        for name, numbers in [("a.yaml", range(12)), ("b.yaml", range(12, 20))]
    ]
    said = lan.run(*SCATTER, *sweeps, "--detach").stderr
    assert "12 cells are packed into 3" in said and "8 cells are packed into 2" in said
    assert "AssocMaxSubmitJobLimit" in said and len(slurm.active_jobs()) == 6
    assert "AssocMaxSubmitJobLimit" in lan.run(*SCATTER, *sweeps, expect=2).stderr

    # The run's own tasks fill the queue, and the limit leaves room for one array at a time.
    trace.wait_for("start", 2)
    slurm.limit(4)
    resuming = lan.start("resume")
    resuming.wait_for_text("cells wait for room")
    trace.open()
    resuming.finish()
    trace.assert_complete(20)
    assert trace.starts() == dict.fromkeys(range(20), 1)


def test_cells_are_packed_to_fit_the_sites_max_job_count(lan, start_slurm):
    trace, slurm = Trace(lan), start_slurm("n1", config="MaxJobCount=5")
    assert "20 cells are packed into" in lan.run(*SCATTER, trace.sweep(20)).stderr
    trace.assert_complete(20)
    assert len(slurm.jobs()) in (4, 5)


def test_jobs_are_followed_and_stopped_on_the_cluster_that_took_them(lan, start_slurm):
    trace, slurm = Trace(lan), start_slurm("n1", kind=SlurmSite, max_array_size=3)
    near = slurm.add_default_cluster()

    def running():
        return lan.run("status", "--json", env=near).json["runs"][-1]["running"]

    for directives, env, is_released in [
        (["-M test"], {}, False),
        ([], {"SBATCH_CLUSTERS": "test"}, False),
        (["--clusters=near,test"], {}, True),
    ]:
        trace.file.write_text("")
        sweep = trace.sweep(4, trace.gate(), slurm={"directives": directives})
        lan.run(*SCATTER, sweep, "--detach", env=near | env)
        trace.wait_for("start", 2)
        assert len(slurm.active_jobs()) == 3
        for path in lan.root.glob(".fabfleet/runs/*/slurm/arrays/*.json") if is_released else ():
            record = json.loads(path.read_text())
            del record["cluster"]
            path.write_text(json.dumps(record))
        assert running() == 2
        assert "still going" in lan.run("clean", "--force", "--run", "latest", env=near, expect=1).stderr
        lan.run("stop", env=near)
        assert not slurm.unfinished_jobs()
    trace.open()
    lan.run("resume", "--run", "latest", env=near)
    trace.assert_complete(4)


@pytest.mark.parametrize("login", [None, "gate"])
def test_env_extends_the_value_that_the_job_has_and_only_once(lan, start_slurm, login):
    start_slurm("n1", login=login)
    lan.configure(project={"env": {"PATH": "/tools:$PATH", "LIBS": "/mine:$LIBS", "PLAIN": "$PATH"}})
    command = 'printf "%s\\n" "$PATH" "$LIBS" "$PLAIN"'

    def seen(*directives):
        lan.write("sweep.yaml", {"command": command, "name": "c", "slurm": {"directives": list(directives)}})
        lan.run(*SCATTER, "sweep.yaml")
        return (lan.root / "results/latest/cells/c/fabfleet.log").read_text().splitlines()

    path, libraries, plain = seen()
    assert path.startswith("/tools:") and path.count("/tools") == 1 and "/usr/bin" in path.split(os.pathsep)
    assert (libraries, plain) == ("/mine", "$PATH")
    assert seen("--export=ALL,PATH=/usr/bin:/bin,LIBS=/theirs") == [
        "/tools:/usr/bin:/bin",
        "/mine:/theirs",
        "$PATH",
    ]


@pytest.mark.parametrize("login", [None, "gate"])
def test_clean_says_what_it_frees_and_a_dry_run_removes_nothing(lan, start_slurm, login):
    lan.agent = None  # the run keeps a copy of it, which would have all that other tests have compiled
    trace, slurm = Trace(lan), start_slurm("n1", login=login)
    lan.run(*SCATTER, trace.sweep(2, "head -c 3000000 /dev/urandom > {out}/big"))
    wait_until(lambda: not slurm.active_jobs())
    runs = (slurm.shared / lan.root.name if login else lan.root) / ".fabfleet/runs"
    files = sorted(runs.rglob("*"))
    size = sum(path.stat().st_size for path in files if path.is_file())
    (predicted,) = lan.run("clean", "--dry-run", "--json").json["runs"]
    assert sorted(runs.rglob("*")) == files
    assert 6_000_000 < size <= predicted["freed_bytes"] < size + 1_000_000
    assert lan.run("clean", "--json").json["runs"] == [predicted]
    assert not list(runs.iterdir())
    assert (lan.root / "results/latest/cells/c1/big").stat().st_size == 3_000_000
