"""The day that one method turns out to have a bug: `resume` runs its rows again, and loses nothing."""

import json
import shutil
import sys

import pytest
from fabfleet import Cluster

from support.waiting import wait_until

SIM = """
import os, time

def lasso(rep):
    return 0.740

def ridge(rep):
    return 0.950

def run(method, rep, seed, out):
    with open(os.environ["LOG"], "a") as file:
        file.write(f"{method} {rep}\\n")
    while os.path.exists(f"{os.environ['LOG']}-hold-{method}-{rep}"):
        time.sleep(0.02)
    coverage = globals()[method](rep)
    with open(f"{out}/coverage", "w") as file:
        file.write(str(coverage))
    return {"coverage": coverage, "drawn": seed}
"""


class Study:
    """Two methods with two replicates each, on one slot. Each call leaves a line in a log outside the run."""

    def __init__(self, fleet):
        self.fleet, self.log, self.folder = fleet, fleet.folder / "calls", fleet.root / "results/study"
        self.log.touch()
        fleet.add_local("a", slots=1)
        fleet.write("sim.py", SIM)
        self.set_grid(rep=[0, 1])

    def set_grid(self, **grid):
        keys = {"function": "sim.py:run", "name": "{method}{rep}", "env": {"LOG": str(self.log)}}
        self.fleet.write("sweep.yaml", keys | {"grid": {"method": ["lasso", "ridge"], **grid}})

    def start(self):
        self.run = Cluster().scatter("sweep.yaml", "study", wait=True)
        self.calls()
        return self.run

    def set_lasso(self, text):
        self.fleet.write("sim.py", SIM.replace("0.740", text))

    def calls(self):
        """The calls since the last look."""
        lines = self.log.read_text().splitlines()
        self.log.write_text("")
        return lines

    def table(self, name="results"):
        """Each row's coverage, or its status if it has failed."""
        path = self.folder / f"{name}.jsonl"
        rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
        return [(row["name"], row["result"]["coverage"] if row["result"] else row["status"]) for row in rows]

    def files(self):
        return {
            str(path.parent.relative_to(self.folder)): float(path.read_text())
            for path in self.folder.rglob("coverage")
        }

    def means(self, **query):
        found = self.run.results(by="method", field="coverage", stat="mean", **query)
        return [(row["count"], round(row["mean"], 4)) for row in found.rows], " ".join(found.notes)

    def before_and_after(self):
        rows = self.run.results(by="method", field="coverage", diff=True).rows
        return [(r["rows"], round(r["coverage_mean_old"], 4), round(r["coverage_mean_new"], 4)) for r in rows]


RIDGE = [("ridge0", 0.95), ("ridge1", 0.95)]
RIDGE_FILES = {"cells/ridge0": 0.95, "cells/ridge1": 0.95}


@pytest.fixture
def study(inside):
    return Study(inside)


def test_the_buggy_and_the_right_rows_are_never_averaged(study):
    run, fleet = study.start(), study.fleet
    seeds = [row["result"]["drawn"] for row in run.rows()]
    assert run.status().stale == 0
    study.set_lasso("0.939")
    assert run.status().stale == 2 and [row["stale"] for row in run.rows()] == [True, True, False, False]
    means, notes = study.means()
    assert means == [(2, 0.74), (2, 0.95)] and "2 rows are stale" in notes

    study.set_grid(rep=[0, 1, 2, 3])
    plan = fleet.run("resume", "--plan", "--json").json
    assert (plan["unfinished"], plan["stale"], plan["reasons"]) == (4, 2, {"sim.py: lasso": 2})
    run.resume(where="rep > 1", wait=True)
    assert sorted(study.calls()) == ["lasso 2", "lasso 3", "ridge 2", "ridge 3"]
    means, notes = study.means()
    assert means == [(2, 0.939), (4, 0.95)] and "new rows" in notes  # and not 0.8395
    with pytest.warns(UserWarning, match="2 rows"):
        assert run.to_pandas().groupby("params.method")["result.coverage"].mean()["lasso"] == 0.939
    assert len(run.to_pandas(stale=True)) == 8
    assert "0.839" not in run.report(by="method").read_text()

    study.set_grid(rep=[0, 1, 2, 3, 4])
    done = fleet.run("resume")
    assert "2 stale rows run again" in done.stderr and "sim.py: lasso (2 rows)" in done.stderr
    assert study.calls() == ["lasso 4", "ridge 4", "lasso 0", "lasso 1"]
    assert study.means() == ([(5, 0.939), (5, 0.95)], "")
    assert [row["result"]["drawn"] for row in run.rows() if row["params"]["rep"] < 2] == seeds
    assert study.table("replaced") == [("lasso0", 0.74), ("lasso1", 0.74)]
    assert run.rerun("lasso0").agree
    changed = fleet.run("results", "--diff").stdout
    assert "0.74" in changed and "0.939" in changed
    assert study.before_and_after() == [(2, 0.74, 0.939), (5, 0.95, 0.95)]

    study.set_lasso("0.5")
    run.resume(cell="lasso3", wait=True)
    assert study.before_and_after() == [(1, 0.939, 0.5), (5, 0.95, 0.95)]


def test_versions_are_told_apart_although_the_study_has_its_own_columns_stale_and_round(study):
    study.fleet.write("sim.py", code := SIM.replace('"drawn": seed', '"stale": 0, "round": 7'))
    study.start()
    study.fleet.write("sim.py", code.replace("0.740", "0.939"))
    Cluster().scatter("sweep.yaml", "mended", wait=True)
    found = Cluster().results(["study", "mended"], by="method", field="coverage", stat="mean")
    assert {row["method"]: row["mean"] for row in found.rows} == {"lasso": 0.939, "ridge": 0.95}
    study.run.resume(wait=True)
    assert "The project's files that differ: sim.py." in study.run.results(diff=True).notes


def test_a_replaced_row_comes_back_with_its_files_until_it_is_pruned(study):
    run = study.start()
    study.set_lasso("0.939")
    run.resume(wait=True)
    assert study.calls() == ["lasso 0", "lasso 1"]
    for now, other, round in ((0.74, 0.939, 2), (0.939, 0.74, 1)):
        study.set_lasso(f"{now:.3f}")
        assert run.plan().restored == 2
        run.resume(wait=True)
        assert study.calls() == []
        assert study.table() == [("lasso0", now), ("lasso1", now), *RIDGE]
        aside = {f"replaced/lasso{rep}/round-{round}": other for rep in (0, 1)}
        assert study.files() == {"cells/lasso0": now, "cells/lasso1": now, **aside, **RIDGE_FILES}

    run.resume(prune=True, wait=True)
    assert study.table("replaced") == [] and not (study.folder / "replaced").exists()
    study.set_lasso("0.740")
    assert (run.plan().restored, run.plan().stale) == (0, 2)


def test_a_redo_that_fails_or_is_stopped_loses_nothing(study):
    run = study.start()
    study.set_lasso("1 / 0")
    (hold := study.log.with_name("calls-hold-lasso-1")).touch()
    run.resume(prune=True)
    wait_until(lambda: "lasso 1" in study.log.read_text())
    run.stop()
    hold.unlink()
    assert study.table() == [("lasso0", "failed"), ("lasso1", 0.74), *RIDGE]
    assert [row["stale"] for row in study.fleet.rows()] == [False, True, False, False]
    assert study.files() == {"replaced/lasso0/round-1": 0.74, "cells/lasso1": 0.74, **RIDGE_FILES}

    study.calls()
    study.set_lasso("0.740")
    status = run.resume(prune=True, wait=True).status()
    assert study.calls() == [] and (status.state, status.ok, status.total, status.stale) == (
        "finished",
        4,
        4,
        0,
    )
    assert study.files() == {"cells/lasso0": 0.74, "cells/lasso1": 0.74, **RIDGE_FILES}


def test_keep_and_redo_choose_their_cells(study):
    run = study.start()
    study.fleet.write("sim.py", SIM.replace("    coverage =", "    unused = 1\n    coverage ="))
    run.resume(keep=True, where="method == 'ridge'", wait=True)
    assert study.calls() == [] and run.status().stale == 2
    assert [row.get("kept") for row in study.fleet.rows()] == [None, None, True, True]
    run.resume(redo=True, cell="ridge1", wait=True)
    assert study.calls() == ["ridge 1"]
    run.resume(wait=True)
    assert study.calls() == ["lasso 0", "lasso 1"]
    study.fleet.write(
        "sim.py", SIM.replace("    coverage =", "    unused = 1\n    coverage =").replace("0.950", "1")
    )
    assert run.plan().reasons == {"sim.py: ridge": 2}
    assert "--keep and --redo" in study.fleet.run("resume", "--keep", "--redo", expect=2).stderr


def test_a_detached_redo_is_rebuilt_from_the_node(study):
    study.start()
    study.set_lasso("0.939")
    study.fleet.run("resume", "--detach")
    wait_until(lambda: len(study.log.read_text().splitlines()) >= 2)
    study.fleet.assert_no_processes()
    shutil.rmtree(study.fleet.root / "results")
    status = study.fleet.run("collect", "--run", "study", "--json").json
    assert (status["total"], status["ok"], status["stale"]) == (4, 4, 0)
    assert study.table() == [("lasso0", 0.939), ("lasso1", 0.939), *RIDGE]
    aside = {"replaced/lasso0/round-1": 0.74, "replaced/lasso1/round-1": 0.74}
    assert study.files() == {"cells/lasso0": 0.939, "cells/lasso1": 0.939, **aside, **RIDGE_FILES}


def test_a_terminal_is_asked_before_more_than_an_hour_of_work(study, terminal):
    run = study.start()
    records = study.folder / "state/records.jsonl"
    slow = [json.loads(line) | {"wall_s": 2000} for line in records.read_text().splitlines()]
    records.write_text("".join(json.dumps(record, separators=(",", ":")) + "\n" for record in slow))
    study.set_lasso("0.939")
    assert run.plan().seconds == 4000
    terminal.type("fabfleet resume; echo status $?")
    terminal.wait_for("Go on?")
    terminal.type("n")
    terminal.wait_for("status 1")
    assert study.calls() == [] and run.plan().stale == 2


def test_only_an_unfinished_cell_goes_on_from_its_checkpoint(inside):
    inside.add_local("a")
    step = 'echo {} >> "$1/steps"; [ $2 = done ] || [ {} ] || exit 1; echo "\\"$(echo $(cat "$1/steps"))\\""'
    inside.write("step.sh", step.format("old", "-z x"))
    sweep = {"command": "sh step.sh {checkpoint} {kind}", "name": "{kind}"}
    inside.write("sweep.yaml", sweep | {"grid": {"kind": ["done", "crashed", "wrong"]}})
    run = Cluster().scatter("sweep.yaml", wait=True)
    old = run.rows()[0]["code"]
    inside.write("step.sh", step.format("new", "-n x"))
    run.resume(redo=True, cell="wrong", wait=True)
    run.resume(wait=True)
    found = [(row["result"], row.get("began_code"), row["stale"]) for row in run.rows()]
    assert found == [("new", None, False), ("old new", old, False), ("new", None, False)]


def test_an_added_factor_keeps_the_rows_that_it_does_not_change(inside):
    inside.add_local("a")
    inside.write(
        "f.py", "SHIFT = 1.0\ndef f(n, scale, seed, shift=SHIFT):\n    return [n * scale + shift, seed]\n"
    )
    sweep = {"function": "f.py:f", "params": {"scale": 1}}
    inside.write("sweep.yaml", sweep | {"grid": {"n": [10, 20]}})
    run = Cluster().scatter("sweep.yaml", wait=True)
    first = [(row["name"], row["seed"], row["result"]) for row in run.rows()]

    inside.write("sweep.yaml", sweep | {"grid": {"n": [10, 20], "shift": [1, 2], "scale": [1, 3]}})
    rows = run.resume(wait=True).rows()
    kept = [row for row in rows if row["round"] == 1]
    assert len(inside.rows()) == 8 and [(row["name"], row["seed"], row["result"]) for row in kept] == first
    assert [row["params"] for row in kept] == [{"n": n, "shift": 1, "scale": 1} for n in (10, 20)]
    assert run.rerun(first[0][0]).agree
    again = run.resume(redo=True, cell=first[0][0], wait=True).rows()[0]
    assert (again["round"], again["seed"], again["result"]) == (3, *first[0][1:])


@pytest.mark.parametrize("engine", ["slurm", "dask"])
def test_stale_rows_run_again_on_other_engines(lan, start_slurm, engine):
    if engine == "slurm":
        start_slurm("n1")
    else:
        lan.configure(defaults={"python": sys.executable})
        lan.add_nodes(n1=1)
    code = "def good(): return 1\ndef bad(): return {}\ndef f(which): return globals()[which]()\n"
    lan.write("f.py", code.format(2))
    lan.write("sweep.yaml", {"function": "f.py:f", "grid": {"which": ["good", "bad"]}})
    lan.run("scatter", "--configs", "sweep.yaml", "--engine", engine)
    lan.write("f.py", code.format(3))
    lan.run("resume")
    assert [(row["result"], row["round"], row["stale"]) for row in lan.rows()] == [
        (1, 1, False),
        (3, 2, False),
    ]


def test_an_output_that_is_written_again_takes_the_plain_name(inside):
    inside.add_local("a")
    inside.write("sweep.yaml", {"command": "sh fit.sh", "outputs": ["fits"]})
    inside.write("fit.sh", "printf wrong > fits/fit.csv")
    run = Cluster().scatter("sweep.yaml", wait=True)
    for now, other in (("right", "wrong"), ("wrong", "right")):
        inside.write("fit.sh", f"printf {now} > fits/fit.csv")
        run.resume(wait=True)
        files = {path.name: path.read_text() for path in (run.folder / "outputs/fits").iterdir()}
        assert files.pop("fit.csv") == now and list(files.values()) == [other]
