"""Sweeps beside other projects and other people. No real GPU is used: a script stands in for nvidia-smi."""

import itertools
import os
import sys
import time

from support.dask import DaskCluster
from support.gpus import Gpus
from support.sweeps import Trace
from support.waiting import wait_until


def note(trace, what="$CUDA_VISIBLE_DEVICES"):
    return f"echo {what} > '{trace.folder}'/note-$i"


def notes(trace, *cells):
    paths = [trace.folder / f"note-{i}" for i in cells]
    wait_until(lambda: all(path.exists() and path.read_text() for path in paths))
    return [path.read_text().strip() for path in paths]


def waiting_for(fleet, text, *flags):
    """The first node's status, once it gives that reason."""

    def seen():
        node = fleet.run("status", "--json", *flags).json["nodes"][0]
        return node if any(text in why for why in node["waiting"]) else None

    return wait_until(seen, lambda: f"{text!r} in:\n{fleet.run('status', *flags).stdout}")


def test_two_projects_share_a_machine_that_they_call_differently_and_free_gpus_go_first(fleet, trace):
    gpus = Gpus(fleet, 3)
    gpus.use(0)
    machine = {"local": True, "slots": 3, "gpus": 3, "env": gpus.env}
    fleet.configure(nodes={"a": machine})
    fleet.write("other/hosts.yaml", {"nodes": {"box": machine}})
    work = f"{note(trace)}; {trace.gate()}"
    fleet.run("scatter", "--detach", "--configs", trace.sweep([{"i": 10}, {"i": 11}], work, gpus=0.5))
    assert notes(trace, 10, 11) == ["1", "1"]
    trace.sweep(2, work, "other/sweep.yaml", gpus=1)
    other = fleet.start("scatter", "--configs", "sweep.yaml", cwd=fleet.root / "other")
    assert notes(trace, 0) == ["2"]
    assert waiting_for(fleet, "no slot is free")["busy"] == 3 == len(trace.starts())
    trace.open()
    other.finish()
    fleet.run("watch")


def test_cells_are_packed_by_memory_and_one_that_fits_nowhere_is_refused(fleet, trace):
    fleet.add_local("a", slots=4)
    refused = fleet.run("scatter", "--configs", trace.sweep(2, memory="1G + i * 999T"), expect=2).stderr
    assert "cell 1 needs" in refused and "fits none of the nodes. The largest has" in refused
    assert not trace.starts() and not (fleet.root / "results/latest").exists()
    fleet.add_local("a", slots=4, memory="8G")
    fleet.run("scatter", "--detach", "--configs", trace.sweep(3, trace.gate(), memory="2G if i == 2 else 5G"))
    waiting_for(fleet, "the next cell needs 5G of memory")
    trace.wait_for("start", 2)
    assert set(trace.starts()) == {0, 2}
    trace.open()
    fleet.run("watch")
    trace.assert_complete(3)


GROWS = """
import os, sys, time
kept = b"x" * 60_000_000
for _ in range(3):
    if not os.fork():
        if sys.argv[1] == "1":  # a daemon with pages of its own
            os.setsid()
            if os.fork(): os._exit(0)
            kept = b"y" * 60_000_000
        time.sleep(1 if sys.argv[1] == "0" else 600)
        os._exit(0)
time.sleep(1 if sys.argv[1] == "0" else 600)
"""


def test_a_cell_whose_processes_outgrow_its_memory_is_ended_and_shared_pages_count_once(fleet, trace):
    fleet.add_node("a", slots=2, ordinary=True)
    fleet.write("grow.py", GROWS)
    fleet.write("sweep.yaml", {"command": "python3 grow.py {i}", "grid": {"i": [0, 1]}, "memory": "200M"})
    done = fleet.run("scatter", "--configs", "sweep.yaml", expect=1)
    shares, grows = fleet.rows()
    assert shares["status"] == "ok" and "cause" not in shares and 60 < shares["max_rss_mb"] < 100
    assert (grows["status"], grows["cause"]) == ("failed", "memory") and 209 < grows["max_rss_mb"] < 300
    assert "above its memory of 200M" in done.stdout
    assert "sweep.yaml: 1 cell ran out of memory. Try memory: 400M." in done.stdout
    fleet.write("sweep.yaml", {"command": "python3 -c 'b\"x\" * 150_000_000'"})
    assert "Suggested: memory: 200M" in fleet.run("scatter", "--configs", "sweep.yaml").stdout


def test_a_warm_worker_that_outgrows_its_cells_memory_is_replaced(fleet):
    fleet.add_local("a")
    fleet.write(
        "f.py", "import time\ndef f(mb):\n    kept = b'x' * mb * 2**20\n    time.sleep(600 * (mb > 1))"
    )
    sweep = {"function": "f.py:f", "cells": [{"mb": 1}, {"mb": 150}, {"mb": 1}], "memory": "100M"}
    fleet.run("scatter", "--configs", fleet.write("sweep.yaml", sweep), expect=1)
    assert [(row["status"], row.get("cause")) for row in fleet.rows()] == [
        ("ok", None),
        ("failed", "memory"),
        ("ok", None),
    ]


def test_a_drained_node_finishes_its_cells_and_the_queued_ones_move_or_wait(fleet, trace):
    fleet.add_local("a", tags=["only"])
    fleet.add_local("b")
    assert "name the nodes" in fleet.run("drain", expect=2).stderr
    sweep = fleet.start("scatter", "--configs", trace.sweep(6, trace.gate()))
    trace.wait_for("start", 2)
    assert fleet.run("drain", "--nodes", "a").stdout == "a: drained, with 1 slot still busy\n"
    trace.open()
    assert "a: it is drained" in sweep.finish().stderr
    assert sorted(row["node"] for row in trace.assert_complete(6)) == ["a", *"bbbbb"]
    fleet.run("scatter", "--detach", "--configs", trace.sweep([{"i": 7}], tags="only"))
    assert waiting_for(fleet, "it is drained")["closed"] and 7 not in trace.starts()
    shown = fleet.run("status").stdout
    assert "paused" in shown and "a: cells wait: it is drained, until drain --undo" in shown
    fleet.run("drain", "--undo")
    trace.wait_for("end", 7)


def test_cells_start_only_in_a_nodes_hours(fleet, trace):
    def hours(start, end):
        return "-".join(
            time.strftime("%H:%M", time.localtime(time.time() + 3600 * at)) for at in (start, end)
        )

    fleet.add_local("desk", hours=hours(1, -1))
    sweep = fleet.start("scatter", "--configs", trace.sweep(2))
    waiting_for(fleet, "it starts cells only in the hours")
    assert not trace.starts()
    fleet.add_local("desk", hours=hours(-1, 1))
    sweep.finish()
    trace.assert_complete(2)


def test_a_shared_node_gives_way_and_takes_its_slots_back(lan):
    trace, gpus = Trace(lan), Gpus(lan, 2)
    lan.add_node("a", slots=4, gpus=2, shared=True, env=gpus.env)
    # The tests' own machine is busy, so the node is shown figures of our making.
    stat, meminfo = lan.folder / "stat", lan.folder / "meminfo"
    ticks = itertools.count(0, 10**6)

    def show(path, text):
        with open(os.open(path, os.O_WRONLY | os.O_CREAT), "w") as file:
            file.write(text)

    def load():
        show(stat, f"cpu0 {next(ticks):12} 0 0 0\n")

    def leave_free(percent):
        show(meminfo, f"MemTotal: {10**9} kB\nMemFree: 0 kB\nMemAvailable: {percent * 10**7:12} kB\n")

    load()
    leave_free(30)
    gpus.use(0, 1)
    lan.network.hosts["a"].sh(f"mount --bind {stat} /proc/stat; mount --bind {meminfo} /proc/meminfo")
    work = f"{note(trace, '$(nice) $CUDA_VISIBLE_DEVICES')}; {trace.gate('gate-{i}')}"
    lan.run("scatter", "--detach", "--configs", trace.sweep(5, work, gpus="1 if i == 4 else 0", cost="9 - i"))
    assert [int(each.split()[0]) for each in notes(trace, 0, 1)] == [max(10, os.nice(0))] * 2
    waiting_for(lan, "70% of the memory, which leaves 2 of 4 slots")
    assert len(trace.starts()) == 2

    def says_all_cores_are_used():
        load()
        return any("100% of the cores" in path.read_text() for path in lan.tmp.glob("*/ledger-*/FAB*"))

    wait_until(says_all_cores_are_used)
    leave_free(90)
    trace.wait_for("start", 4)
    trace.open("gate-0")
    waiting_for(lan, "GPUs are in use: 0 by root; 1 by root")
    assert len(trace.starts()) == 4
    gpus.use(0)
    assert notes(trace, 4)[0].split()[1] == "1"
    lan.run("stop")


def test_cells_move_away_from_a_shared_node_whose_gpus_are_in_use(fleet, trace):
    gpus = Gpus(fleet, 1)
    gpus.use(0)
    fleet.add_local("a", gpus=1, shared=True, env=gpus.env)
    fleet.add_node("b", gpus=1)
    fleet.run("scatter", "--configs", trace.sweep(4, gpus=1))
    assert {row["node"] for row in trace.assert_complete(4)} == {"b"}


def test_slurm_is_asked_for_the_memory(lan, start_slurm):
    trace, slurm = Trace(lan), start_slurm("n1", gpus=1)
    sweep = trace.sweep(3, trace.gate(), memory="1G if i == 2 else 490M + i * 10M", gpus=0.5)
    lan.run("scatter", "--configs", sweep, "--engine", "slurm", "--detach")
    asked = slurm.run("squeue", "-h", "-r", "-o%m,%b").split()
    assert sorted(asked) == ["1G,gres:gpu:1", "500M,gres:gpu:1", "500M,gres:gpu:1"]
    trace.open()
    lan.run("watch")
    trace.assert_complete(3)


def test_our_own_dask_cluster_packs_by_memory_and_spares_a_drained_node(lan):
    trace = Trace(lan)
    lan.configure(defaults={"python": sys.executable})
    lan.add_node("a", slots=2, memory="3G", gpus=1)
    lan.add_node("b", slots=2, gpus=1)
    lan.run("drain", "--nodes", "b")
    done = lan.run(
        "scatter", "--engine", "dask", "--configs", trace.sweep(3, "sleep 0.3", memory="2G", gpus=0.5)
    )
    trace.assert_complete(3)
    assert trace.most_at_once() == {"a": 1} and "b: it is drained" in done.stderr


def test_cells_ask_another_dask_cluster_for_the_memory_that_it_offers(lan):
    trace = Trace(lan)
    cluster = DaskCluster(lan, ["n1"], env={"DASK_DISTRIBUTED__WORKER__RESOURCES__MEMORY": str(3 * 2**30)})
    try:
        scatter = ["scatter", "--scheduler", cluster.address, "--configs"]
        lan.run(*scatter, trace.sweep(3, "sleep 0.3", memory="2G"))
        assert trace.most_at_once() == {"n1": 1}
        assert "The largest has 3G" in lan.run(*scatter, trace.sweep(1, memory="4G"), expect=2).stderr
    finally:
        cluster.stop()
