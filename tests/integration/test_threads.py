"""Many nodes at once, with Python switching threads so often that a race has its chance to show."""

import sys

import pytest

from support.fleet import FABFLEET
from support.waiting import wait_until

NODES = [f"n{number:02}" for number in range(18)]
RESTLESS = [*FABFLEET[:-1], "import sys; sys.setswitchinterval(1e-6); " + FABFLEET[-1]]


@pytest.fixture
def run(fleet):
    for alias in NODES:
        fleet.add_local(alias, workdir=str(fleet.folder / alias), lan_ip="127.0.0.1")
    return lambda *words, **how: fleet.run(*words, program=RESTLESS, **how)


def test_a_sweep_is_stopped_resumed_and_collected(fleet, trace, run):
    sweep = trace.sweep(
        54, f"echo $i > raw/$i; [ $i -lt 18 ] || {trace.gate()}", outputs=["raw"], cost="99 - i"
    )
    run("scatter", "--configs", sweep, "--detach")
    trace.wait_for("start", 36)

    def counts():
        (shown,) = run("status", "--json").json["runs"]
        return shown["ok"], shown["running"]

    wait_until(lambda: counts() == (18, 18), counts)
    run("collect", "stop")
    trace.open()
    run("resume", "clean")
    trace.assert_complete(54)
    assert sorted(i for _, i in trace.events("end")) == list(range(54))
    outputs = fleet.root / "results/latest/outputs/raw"
    assert {path.read_text() for path in outputs.iterdir()} == {f"{i}\n" for i in range(54)}


def test_each_rank_of_a_gang_is_heard_once(run):
    done = run(
        "launch",
        "--nodes",
        ",".join(NODES),
        "--",
        sys.executable,
        "-c",
        "import os; print('I am', os.environ['RANK'])",
    )
    heard = [int(line.split()[-1]) for line in done.stdout.splitlines() if "] I am " in line]
    assert sorted(heard) == list(range(18))


def test_concurrent_trials_find_the_bad_node(fleet, run):
    fleet.configure(nodes={"n11": fleet.settings["nodes"]["n11"] | {"env": {"BAD": "1"}}})
    done = run("bisect", "--cmd", 'test -z "$BAD"', "--max-concurrent-trials", 8, "--json", expect=1)
    assert done.json["suspect_nodes"] == ["n11"]
