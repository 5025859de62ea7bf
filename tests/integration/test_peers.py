"""Sweeps whose nodes balance among themselves, with real cuts between namespaces."""

import contextlib
import itertools
import json
import os
import threading

import pytest

from fabfile import Cluster
from fabfile.agent.peers.dialer import Dialer
from fabfile.agent.sweep.journal import Journal
from fabfile.sweep.engines.ssh.node_client import NodeClient
from fabfile.sweep.exchange.code import CodeSupply
from support.fleet import REPOSITORY
from support.peers import allow_peers, isolate, open_ports, peers, wait_until_linked
from support.sweeps import Trace, journal
from support.waiting import AMPLE_SECONDS, lacking, wait_until


@pytest.fixture
def trace(lan):
    return Trace(lan)


def gates(trace):
    """A cell waits for a file that is named after its node."""
    return trace.gate("{node}")


def queued_on(fleet, alias):
    with contextlib.closing(Journal(str(journal(fleet, alias).parent), writable=False)) as queue:
        queue.catch_up()
        return {*queue.queued, *queue.running}


def ended_on(trace, *aliases):
    return {i for node, i in trace.events("end") if node in aliases}


def test_detached_nodes_pass_cells_on_over_tls_notify_once_and_leave_nothing(lan, trace):
    lan.add_nodes(a=1, b=1)
    lan.add_node("c", slots=1, lan_ip="10.77.1.4")
    allow_peers(lan, "lan", project={"pass_env": ["TOKEN"]})
    notices = trace.folder / "notices"
    work = f'{gates(trace)}; [ "$TOKEN" = "s3c"ret ] || exit 1'
    sweep = trace.sweep(12, work, notify=f"echo {{run}} {{ok}} {{failed}} {{dropped}} >> '{notices}'")
    done = lan.run("scatter", "--configs", sweep, "--detach", "--run", "night", env={"TOKEN": "s3cret"})
    assert "on its own" not in done.text
    assert [address for address, _ in open_ports(lan, "c")] == ["10.77.1.4"]
    assert (lan.root / "results/night/state/peers.json").stat().st_mode & 0o077 == 0

    trace.wait_for("start", 3)
    dropped = min(set(range(12)) - trace.starts().keys())
    lan.run("stop", "--cell", f"c{dropped}")
    trace.open("b")
    trace.wait_for("end", 9, "b")
    # An idle node must stay in the run, since cells may yet come to it.
    lan.run("collect")
    assert (
        "still going" in lan.run("clean", "--run", "night", expect=None).text and journal(lan, "b").exists()
    )
    trace.open("a")
    trace.open("c")
    lan.assert_no_processes()
    assert not any(open_ports(lan, alias) for alias in "abc") and not list(lan.tmp.glob("*/peers/*"))
    assert notices.read_text() == "night 11 0 1\n"
    assert trace.starts() == dict.fromkeys(set(range(12)) - {dropped}, 1)
    lan.run("collect")
    assert [row["status"] for row in lan.rows()].count("ok") == 11
    assert not (lan.root / "results/night/state/peers.json").exists()
    for path in (path for path in (lan.folder / "homes").rglob("*") if path.is_file()):
        assert b"s3cret" not in path.read_bytes()
        assert b"-BEGIN PRIVATE KEY" not in path.read_bytes()


def test_the_nodes_take_over_from_a_killed_controller_and_from_a_cut_one_and_hand_back(lan, trace):
    lan.add_nodes(a=1, b=1, c=1)
    allow_peers(lan, ssh={"connect_timeout": AMPLE_SECONDS})
    # Cells below 12 may run on b, and the others on c. None of those on a ever ends before the last.
    lan.configure(nodes={"a": {"tags": ["ab", "ac"]}, "b": {"tags": ["ab"]}, "c": {"tags": ["ac"]}})
    sweeps = [
        trace.sweep([{"i": i} for i in range(first, first + 12)], gates(trace), f"{tag}.yaml", tags=[tag])
        for first, tag in ((0, "ab"), (12, "ac"))
    ]
    scatter = lan.start("scatter", "--configs", *sweeps)
    wait_until_linked(lan, *"abc")
    scatter.kill()
    before = peers(lan)
    trace.wait_for("start", 3)
    (stuck,) = (i for node, i in trace.events("start") if node == "a")
    trace.open("b")
    wait_until(lambda: ended_on(trace, "b") == set(range(12)) - {stuck})

    watch = lan.start("watch")
    wait_until(lambda: len(lan.rows()) >= 11)
    assert peers(lan) == before
    for alias in "abc":
        lan.network.cut(alias)
    wait_until(lambda: "a: " in watch.text and "c: " in watch.text, lambda: watch.text)
    trace.open("c")
    wait_until(lambda: ended_on(trace, "c") == set(range(12, 24)) - {stuck})
    for alias in "abc":
        lan.network.heal(alias)
    watch.wait_for_text("Taking over again")
    trace.open("a")
    watch.finish()
    trace.assert_complete(24)
    assert len(trace.events("end")) == 24
    assert not peers(lan)


def test_the_others_make_up_for_the_balancers_node_and_for_the_results_stranded_on_it(lan, trace):
    lan.add_nodes(a=1, b=1, c=1)
    allow_peers(lan, ssh={"connect_timeout": AMPLE_SECONDS})
    # The first two cells on a have a gate of their own.
    early = f"[ {{node}} = a ] && [ $(grep -c 'start a' '{trace.file}') -le 2 ] && {trace.gate('early')}"
    lan.run("scatter", "--configs", trace.sweep(30, f"{early} || {gates(trace)}"), "--detach")
    trace.open("early")
    trace.wait_for("start", 3, "a")
    isolate(lan, "a")
    trace.open("b")
    trace.open("c")
    wait_until(lambda: peers(lan).keys() == {"a"})
    assert len(ended_on(trace, "a")) == 2 and ended_on(trace, "b", "c") == set(range(30))

    # Cut off, it takes the others for lost. Once the table is whole, collect ends that.
    lan.network.heal("a")
    lan.run("collect")
    lan.assert_all_has_ended()
    trace.assert_complete(30)


def test_over_ssh_no_port_opens_and_a_node_without_a_link_is_named_and_left_to_itself(lan, trace):
    servers = lan.add_nodes(a=1, b=1, c=1)
    allow_peers(lan, "ssh")
    for server in servers[:2]:
        (server.home / ".ssh").mkdir()
        (server.home / ".ssh/config").write_text(
            f"Host c 10.77.1.4\n  Port 1\nHost *\nInclude {lan.ssh_config}\n"
        )
    keys = lan.key.with_suffix(".pub").read_text()

    report = lan.run("doctor", "--json").json
    found = {
        node["alias"]: next(c for c in node["checks"] if c["name"] == "peers") for node in report["nodes"]
    }
    assert {alias: (c["status"], c["value"]) for alias, c in found.items()} == {
        "a": ("ok", "ssh"),
        "b": ("ok", "ssh"),
        "c": ("warn", "alone"),
    }
    done = lan.run("scatter", "--configs", trace.sweep(12, gates(trace)), "--detach")
    (warning,) = (line for line in done.stderr.splitlines() if "on its own" in line)
    assert warning == f"Warning: c: {found['c']['advice']}"
    assert "Connection refused" in warning and "make ssh to it work" in warning
    assert peers(lan).keys() == {"a", "b"} and not any(open_ports(lan, alias) for alias in "abc")

    on_c = len(queued_on(lan, "c"))
    trace.open("b")
    trace.wait_for("start", 1, "a")
    wait_until(lambda: len(ended_on(trace, "b")) == 12 - on_c - 1)
    trace.open("a")
    wait_until(lambda: not peers(lan))
    trace.open("c")
    lan.assert_no_processes()
    assert trace.starts() == dict.fromkeys(range(12), 1) and len(ended_on(trace, "c")) == on_c > 0
    assert lan.key.with_suffix(".pub").read_text() == keys
    assert [os.listdir(server.home / ".ssh") for server in servers[:2]] == [["config"]] * 2


def test_behind_firewalls_the_sweep_runs_as_it_does_without_peers(lan, trace):
    lan.add_nodes(a=1, b=1)
    lan.network.cut("a", "b")
    allow_peers(lan, ssh={"connect_timeout": AMPLE_SECONDS})
    done = lan.run("scatter", "--configs", trace.sweep(4, gates(trace)), "--detach")
    assert "a: it is on its own" in done.stderr and "b: it is on its own" in done.stderr
    assert "timed out" in done.stderr and "TCP connections to its lan_ip" in done.stderr
    assert not peers(lan) and not open_ports(lan, "a")
    trace.open("a")
    trace.open("b")
    lan.run("watch")
    trace.assert_complete(4)


def test_stop_and_resume_end_the_peers_and_without_the_key_there_are_none(fleet):
    trace = Trace(fleet)
    fleet.add_local("a")
    fleet.add_local("b")
    sweep = trace.sweep(4, trace.gate())
    fleet.run("scatter", "--configs", sweep, "--detach")
    assert not peers(fleet) and not list(fleet.workdir("a").glob(".fabfleet/runs/*/*/peers"))
    allow_peers(fleet)
    watch = fleet.start("watch")
    wait_until_linked(fleet, "a", "b")
    watch.kill()
    first = peers(fleet)
    fleet.run("resume", "--detach")
    assert first.keys() == peers(fleet).keys() == {"a", "b"} and not set(first.values()) & {
        *peers(fleet).values()
    }
    fleet.run("stop")
    assert not fleet.processes()
    trace.open()
    fleet.run("resume")
    fleet.assert_all_has_ended()
    assert not list(fleet.tmp.glob("*/peers/*"))
    trace.assert_complete(4)


def test_on_the_oldest_python_no_message_runs_anything_outside_the_plan(fleet):
    python = REPOSITORY / ".venv/python3.9"
    if not python.exists():
        lacking("Python 3.9")
    trace = Trace(fleet)
    for alias in "ab":
        fleet.add_local(alias, python=str(python))
    allow_peers(fleet, "lan", ssh={"connect_timeout": 2})
    fleet.run("scatter", "--configs", trace.sweep(8, gates(trace)), "--detach")
    kept = json.loads((fleet.root / "results/latest/state/peers.json").read_text())
    (port,) = json.loads((journal(fleet, "b").parent / "peers/process.json").read_text())["endpoint"]["ports"]
    dialer = Dialer({"certificate": kept["certificate"], "addresses": [], "timeout": 60})

    def reply_to(line):
        with dialer.dial(("lan", *port)) as link:
            link.sendall(line + b"\n")
            return link.makefile().readline()

    epochs = itertools.count(10**6, 10**6)  # each is above that of a peer which has taken over meanwhile

    def order(**orders):
        nothing = {key: [] for key in ("add", "hold", "drop", "cancel", "first", "restarted")}
        message = {"kind": "order", "sender": "x", "epoch": [next(epochs), 0], "passed": [], "begun": []}
        return json.dumps(message | {"orders": nothing | {"is_first": True, "cursor": 0} | orders}).encode()

    report = wait_until(lambda: json.loads(reply_to(order(add=[8, -1, 10**9]))).get("report"))
    assert report["queue"]["gone"] == [-1, 8, 10**9]
    whole_cell = [0, 1, 1, 1, 0, 0, {"i": "99"}]
    for line in (
        order(add=[whole_cell]),
        order(drop=[[0]]),
        b"{",
        b"[]",
        b'{"kind": "run", "command": "true"}',
    ):
        assert reply_to(line) == ""
    trace.open("b")
    trace.wait_for("end", 7, "b")
    trace.open("a")
    fleet.assert_no_processes()
    assert trace.starts().keys() == set(range(8))


def test_a_node_that_is_still_rejoining_when_the_last_cell_ends_is_left_with_no_peer(inside, monkeypatch):
    trace = Trace(inside)
    inside.add_local("a", slots=1)
    inside.add_local("b", slots=1)
    allow_peers(inside)
    inside.run("scatter", "--configs", trace.sweep(2, gates(trace)), "--detach")
    trace.wait_for("start", 2)
    trace.open("b")
    trace.wait_for("end", 1, "b")
    inside.run("collect")
    is_ending, restore, finish = threading.Event(), CodeSupply.restore, NodeClient.finish

    def restore_b_late(supply, agent, source):
        if source == "b":
            trace.open("a")
            is_ending.wait()
        return restore(supply, agent, source)

    def finish_and_tell(client, *, settle):
        answer = finish(client, settle=settle)
        if client._alias == "b":
            is_ending.set()
        return answer

    monkeypatch.setattr(CodeSupply, "restore", restore_b_late)
    monkeypatch.setattr(NodeClient, "finish", finish_and_tell)
    Cluster().open_run().watch()
    assert not peers(inside)
    trace.assert_complete(2)
