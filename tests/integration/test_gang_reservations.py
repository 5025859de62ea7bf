"""Gangs beside sweeps, each other and other people. A script stands in for nvidia-smi."""

import re
import sys

import pytest

from support.fleet import REPOSITORY
from support.gpus import Gpus
from support.sweeps import Trace
from support.waiting import wait_until

SHOW = 'echo "[$CUDA_VISIBLE_DEVICES]"'


def busy(fleet):
    return [node["busy"] for node in fleet.run("status", "--json").json["nodes"]]


def test_a_launch_holds_its_slots_and_gpus_against_sweeps_and_other_gangs(fleet, trace):
    fleet.add_local("a", slots=2, gpus=[2, 5])
    fleet.write("one.yml", {"nodes": [{"host": "a", "workers": 1, "chief": True}]})
    fleet.run("launch-workers", "--run", "loose", "--cmd", "sleep 600")
    done = fleet.run("launch", "-c", "one.yml", "--detach", "--run", "job", "--cmd", f"{SHOW}; sleep 600")
    assert "warning" not in done.stderr
    assert busy(fleet) == [1]
    assert "[5]" in fleet.run("launch", "-c", "one.yml", "--cmd", SHOW).stdout
    crowded = fleet.run("launch", "--force", "--cmd", SHOW)
    assert "warning: a: too few of its slots are free. Starting anyway" in crowded.stderr
    assert crowded.stdout.count("[2,5]") == 2

    waiting = fleet.start("launch", "--cmd", f"{SHOW}; touch '{fleet.folder}/ran'")
    waiting.wait_for_text("Waiting for a: too few of its slots are free")
    # One slot is free, but the launch has asked first.
    fleet.run(
        "scatter",
        "--detach",
        "--run",
        "cells",
        "--configs",
        trace.sweep(1, f"test -e '{fleet.folder}/ran'", gpus=1),
    )
    assert not (fleet.folder / "ran").exists()
    fleet.run("stop", "--run", "job")
    assert waiting.finish().stdout.count("[2,5]") == 2
    assert fleet.run("watch", "--json").json["run"] == "cells"
    fleet.run("stop", "--run", "loose")


def test_bench_holds_its_slots_and_can_wait_for_them(fleet):
    fleet.add_local("a", slots=2)
    go = fleet.folder / "go"
    coordinator = f"echo up; touch '{fleet.folder}/up'; until [ -e '{go}' ]; do sleep 0.05; done; echo {{}}"
    commands = {"coordinator_command": coordinator, "worker_command": "true", "ready": "up"}
    fleet.write("bench.yaml", commands | {"designs": [{"K": 2, "repeats": 2}]})
    fleet.run("launch-workers", "--reserve", "--count", 1, "--run", "held", "--cmd", "sleep 600")
    bench = fleet.start("bench", "--config", "bench.yaml")
    bench.wait_for_text("Waiting for a")
    assert not (fleet.folder / "up").exists()
    fleet.run("stop", "--run", "held")
    wait_until((fleet.folder / "up").exists)
    assert busy(fleet) == [2]
    go.touch()
    assert "warning" not in bench.finish().stderr


@pytest.mark.parametrize("machines", [1, 2])
def test_two_launches_that_wait_for_the_same_nodes_in_opposite_orders_both_run_alone(fleet, machines):
    for alias in "ab":
        (fleet.add_local if machines == 1 else fleet.add_node)(alias)
    fleet.run("launch-workers", "--reserve", "--run", "held", "--cmd", "sleep 600")
    alone = f"mkdir '{fleet.folder}'/on-{{node}} && sleep 0.3 && rmdir '{fleet.folder}'/on-{{node}}"
    waiting = []
    for first, second in ("ab", "ba"):
        nodes = [{"host": first, "workers": 1, "chief": True}, {"host": second, "workers": 1}]
        config = fleet.write(f"../{first}.yml", {"nodes": nodes})
        waiting.append(fleet.start("launch", "-c", config, "--wait", "--cmd", alone))
        waiting[-1].wait_for_text("Waiting for")
    fleet.run("stop", "--run", "held")
    for each in waiting:
        assert "warning" not in each.finish().stderr


def test_a_waiting_launch_that_is_cut_off_gives_back_what_it_has_reserved(lan):
    trace = Trace(lan)
    lan.add_nodes(a=1, b=1)
    lan.run("scatter", "--detach", "--configs", trace.sweep(2, trace.gate("gate-{node}").replace("'", '"')))
    trace.wait_for("start", 2)
    lan.configure(ssh={"connect_timeout": 3})
    waiting = lan.start("launch", "--cmd", "true")
    first = wait_until(lambda: re.search("Waiting for (.):", waiting.text))[1]
    second = "ab".replace(first, "")
    trace.open(f"gate-{first}")
    waiting.wait_for_text(f"Waiting for {second}")
    assert busy(lan) == [1, 1]

    node, links = lan.network.hosts[first], "ss -tH state established"
    # TCP then gives up in seconds, but as ever only on data that is under way. So wait until there is none.
    wait_until(lambda: not any(int(line.split()[1]) for line in node.sh(links).splitlines()))
    lan.network.cut(first)
    node.sh("echo 3 > /proc/sys/net/ipv4/tcp_retries2")
    wait_until(lambda: not node.sh(links), "the login to close")
    lan.network.heal(first)
    lan.close_masters()
    wait_until(lambda: sorted(busy(lan)) == [0, 1])
    waiting.kill()
    trace.open(f"gate-{second}")


def test_nodes_that_name_the_same_gpu_do_not_wait_for_each_other_and_force_passes_a_drain(fleet):
    fleet.add_local("a", gpus=1)
    fleet.add_local("b", gpus=1)
    assert fleet.run("launch", "--wait", "--cmd", SHOW).stdout.count("[0]") == 2
    fleet.run("drain", "--nodes", "b")
    assert (
        "warning: b: it is drained" in fleet.run("launch", "--force", "--nodes", "b", "--cmd", "true").stderr
    )


def test_on_a_shared_node_a_gang_leaves_other_peoples_gpus_alone(fleet):
    gpus = Gpus(fleet, 2)
    gpus.use(0)
    fleet.add_local("a", slots=2, gpus=2, shared=True, env=gpus.env)
    assert (
        "a: it is shared, and GPU 0 is in use by"
        in fleet.run("launch", "--force", "--cmd", SHOW, expect=1).stderr
    )
    workers = fleet.run("launch-workers", "--attach", "--count", 1, "--cmd", f"{SHOW} $(nice)")
    assert "[1] 10" in workers.stdout
    assert "hidden from this process" in workers.stderr
    waiting = fleet.start("launch", "--cmd", SHOW)
    waiting.wait_for_text("Waiting for a: GPU 0 is in use")
    gpus.use()
    assert waiting.finish().stdout.count("[0,1]") == 2


def test_a_launch_waits_for_a_drained_node_without_holding_the_others(fleet):
    fleet.add_local("a")
    fleet.add_local("b")
    fleet.run("drain", "--nodes", "b")
    waiting = fleet.start("launch", "--cmd", "echo ran")
    script = f"import sys; sys.path.insert(0, {str(REPOSITORY)!r}); import fabfile; fabfile.Cluster().launch('true')"
    program = fleet.start(program=[sys.executable, "-c", script])
    program.wait_for_text("fabfleet: Waiting for b: it is drained")
    waiting.wait_for_text("Waiting for b: it is drained")
    workers = fleet.start("launch-workers", "--nodes", "b", "--attach", "--cmd", "true")
    workers.wait_for_text("Waiting for b: it is drained")
    assert "ran" in fleet.run("launch", "--nodes", "a", "--cmd", "echo ran").stdout
    assert "] ran" not in waiting.text
    fleet.run("drain", "--undo")
    assert waiting.finish().stdout.count("] ran") == 2
    workers.finish()
    program.finish()
    assert "contradict" in fleet.run("launch", "--wait", "--force", "--cmd", "true", expect=2).stderr
