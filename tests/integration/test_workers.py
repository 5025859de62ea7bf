import os
import signal

import pytest

from fabfile.gang.handle import GangHandle
from fabfile.inventory.inventory import Inventory
from fabfile.runs.folder import list_runs
from support.fleet import REPOSITORY
from support.waiting import lacking, need, wait_until

STAY = "echo {id} of {K} on {node} for {connect}; exec sleep 600"


def sleepers(fleet):
    return [pid for pid, line in fleet.processes().items() if line == "sleep 600"]


def the_run(fleet, expect=0):
    (run,) = fleet.run("status", "--json", expect=expect).json["runs"]
    return run["state"], run["total"], run["ok"], run["failed"], run["running"]


def test_detached_workers_outlive_the_login_and_answer_to_status_logs_stop_and_clean(fleet):
    fleet.add_nodes(a=2, b=1)
    started = fleet.run("launch-workers", "--cmd", STAY, "--connect", "head:7000", "--json").json
    assert started["assignment"] == [["a", 2], ["b", 1]]
    fleet.close_masters()
    wait_until(lambda: len(sleepers(fleet)) == 3)
    assert the_run(fleet) == ("running", 3, 0, 0, 3)
    assert fleet.run("logs", "--json").json["logs"] == {
        f"worker-{number}": f"{number} of 3 on {node} for head:7000\n" for number, node in enumerate("aab")
    }
    assert "still runs there" in fleet.run("clean", expect=1).stderr

    os.kill(sleepers(fleet)[0], signal.SIGKILL)
    wait_until(lambda: the_run(fleet) == ("running", 3, 0, 1, 2))
    assert len(fleet.run("logs", "--failed", "--json").json["logs"]) == 1

    fleet.run("stop")
    assert not sleepers(fleet)
    assert the_run(fleet) == ("stopped", 3, 0, 1, 0)
    fleet.run("clean")
    assert not list(fleet.workdir("a").glob(".fabfleet/gangs/*"))
    assert fleet.run("logs", "--cell", "2").stdout == "2 of 3 on b for head:7000\n"


def test_clean_says_what_it_frees_and_a_dry_run_neither_stops_nor_removes(fleet, monkeypatch):
    fleet.add_local("a")
    fleet.run("launch-workers", "--cmd", "head -c 1000000 /dev/urandom; exec sleep 600")
    wait_until(lambda: sleepers(fleet))
    (log,) = fleet.workdir("a").glob(".fabfleet/gangs/*/a/worker-0.log")
    wait_until(lambda: log.stat().st_size == 10**6)
    for name, value in fleet.env.items():
        monkeypatch.setenv(name, value)
    inventory = Inventory(fleet.root / "hosts.yaml")
    handle = GangHandle(list_runs(inventory.project)[0], inventory, print)
    assert "still runs there" in handle.clean(force=False, dry_run=True).failures["a"]
    assert 10**6 <= handle.clean(force=True, dry_run=True).freed["a"] < 1.1 * 10**6
    assert sleepers(fleet) and log.exists()
    assert 10**6 <= handle.clean(force=True).freed["a"] < 1.1 * 10**6
    assert not sleepers(fleet) and not log.exists()


@pytest.mark.parametrize(
    "replace",
    [
        'rm "$log"; ln -s ~/private/worker-0.log "$log"',
        'rm "$log"; mkfifo "$log"',
        'cp "${log%/*}"/*.json ~/private; rm -r "${log%/*}"; ln -s ~/private "${log%/*}"',
    ],
    ids=["link", "pipe", "linked folder"],
)
def test_a_log_that_was_replaced_is_neither_read_nor_written_through(fleet, replace):
    fleet.add_local("a")
    private = fleet.home / "private/worker-0.log"
    private.parent.mkdir()
    private.write_text("not for the controller\n")
    find = "echo first; until log=$(ls .fabfleet/gangs/*/a/worker-0.log 2>&-); do sleep 0.02; done"
    fleet.run("launch-workers", "--attach", "--", "sh", "-c", f"{find}; {replace}; echo second")
    done = fleet.run("logs")
    assert "the log of worker-0 is no longer a plain file" in done.stderr
    assert "not for the controller" not in done.stdout
    assert private.read_text() == "not for the controller\n"
    fleet.run("clean")
    assert private.exists() and not list(fleet.workdir("a").glob(".fabfleet/gangs/*"))


def test_following_the_logs_ends_when_the_workers_do(fleet):
    fleet.add_local("a")
    fleet.run("launch-workers", "--cmd", "echo one; until [ -e ~/go ]; do sleep 0.05; done; echo two")
    following = fleet.start("logs", "--follow", "--cell", "worker-0")
    following.wait_for_text("one")
    (fleet.home / "go").touch()
    assert following.finish().stdout == "one\ntwo\n"
    wait_until(lambda: the_run(fleet) == ("finished", 1, 1, 0, 0))


@pytest.mark.parametrize(
    ("flags", "assignment"),
    [
        (["--count", 3], [["a", 2], ["b", 1]]),
        (["--per-node", 1], [["a", 1], ["b", 1]]),
        (["--count", 3, "--per-node", 3], [["a", 3]]),
    ],
)
def test_workers_fill_the_nodes_in_order(fleet, flags, assignment):
    fleet.add_local("a", slots=2)
    fleet.add_local("b", slots="auto")
    done = fleet.run("launch-workers", "--attach", "--json", *flags, "--cmd", "echo {node}")
    assert done.json["assignment"] == assignment
    assert f"[{assignment[-1][0]} worker {len(done.json['workers']) - 1}] {assignment[-1][0]}" in done.stderr


@pytest.mark.parametrize(("how", "status"), [("ctrl-c", 130), ("stop", 1)])
def test_attached_workers_show_their_output_until_they_are_ended(fleet, how, status):
    fleet.add_nodes(a=1, b=1)
    attached = fleet.start("launch-workers", "--attach", "--connect", "h:1", "--cmd", STAY)
    attached.wait_for_text("[a worker 0] 0 of 2 on a")
    attached.wait_for_text("[b worker 1] 1 of 2 on b")
    attached.interrupt() if how == "ctrl-c" else fleet.run("stop")
    attached.finish(status)
    assert not sleepers(fleet)
    assert the_run(fleet) == ("stopped", 2, 0, 0, 0)


def test_a_worker_that_cannot_start_is_reported_and_none_is_left(fleet):
    fleet.add_local("a")
    fleet.add_local("b", env={"PATH": "/usr/bin/nowhere"})
    done = fleet.run("launch-workers", "--", "sleep", "600", expect=1)
    assert "worker 1 on b ended with status 127" in done.stderr
    assert not sleepers(fleet)
    assert the_run(fleet, expect=1) == ("failed", 2, 0, 1, 0)


def test_an_unreachable_node_means_that_no_worker_starts(fleet):
    fleet.add_nodes(a=1, b=1)[1].stop()
    assert (
        "b: the connection was refused" in fleet.run("launch-workers", "--cmd", "sleep 600", expect=1).stderr
    )
    assert not sleepers(fleet) and not (fleet.root / "results").exists()


def test_workers_run_and_stop_under_python_3_9_and_tcsh(fleet):
    oldest = REPOSITORY / ".venv/python3.9"
    fleet.add_node("a", shell=need("tcsh"), python=str(oldest) if oldest.exists() else lacking("Python 3.9"))
    fleet.run("launch", "--detach", "--cmd", "{python} -V; exec sleep 600")
    wait_until(lambda: sleepers(fleet))
    fleet.run("stop")
    assert "Python 3.9" in fleet.run("logs").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cmd", "w", "--count", 3], "--count: 3 workers do not fit: there is room for 2"),
        (["--cmd", "w {connect}"], "give --connect HOST:PORT"),
        (["--cmd", "w", "--connect", "head"], "--connect: expected HOST:PORT"),
        (["--cmd", "w {rank}"], "unknown placeholder {rank}"),
        (["--cmd", "w {connect:>9}"], "give --connect HOST:PORT"),
        (["--cmd", "w {id.x}"], "id is 0, which has no 'x'"),
        (["--cmd", "w", "--run", "a/b"], "cannot name a run"),
        ([], "launch-workers needs --cmd"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(fleet, flags, message):
    fleet.add_local("a", slots=2)
    assert message in fleet.run("launch-workers", *flags, expect=2).stderr
    assert not (fleet.root / "results").exists() and not fleet.workdir("a").exists()
