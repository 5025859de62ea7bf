"""However an attached gang ends, nothing of it stays on any node, and its neighbour is untouched."""

import os
import re
import signal

import pytest

from support.fleet import FABFLEET
from support.waiting import AMPLE_SECONDS, need, wait_until

# A child in a session of its own, which no signal to a group would reach.
TREE = "(setsid sleep 601 &); sleep 602 & echo $$ > ~/rank-$RANK; wait"
TIMEOUT = 2 * AMPLE_SECONDS
"""mpirun has to start both ranks before it is over."""


def running(fleet, line):
    return {pid for pid, found in fleet.processes().items() if found == line}


@pytest.mark.parametrize("how", [[], ["--mpi"]], ids=["direct", "mpi"])
@pytest.mark.parametrize("event", ["ctrl-c", "timeout", "crash", "sigkill", "cut link"])
def test_nothing_is_left_and_another_gang_is_untouched(lan, event, how):
    need("mpirun")
    lan.add_nodes(a=1, b=1)
    lan.run("launch-workers", "--run", "other", "--cmd", "exec sleep 700")
    neighbours = wait_until(lambda: len(running(lan, "sleep 700")) == 2 and set(lan.processes()))
    if event == "cut link":
        lan.configure(ssh={"connect_timeout": 3})
        lan.close_masters()
    # Output without end fills the channel of a cut link, which must not keep a node from noticing.
    flood = "[ $RANK = 1 ] && (until [ -e ~/cut ]; do sleep 0.1; done; exec yes) & " * (event == "cut link")
    timeout = ["--timeout", TIMEOUT] * (event == "timeout")
    job = lan.start("launch", *how, *timeout, "--cmd", flood + TREE)
    pid_file = lan.servers["b"].home / "rank-1"
    wait_until(lambda: len(running(lan, "sleep 601")) == 2 and pid_file.exists() and pid_file.read_text())

    if event == "ctrl-c":
        job.interrupt()
        job.finish(130)
    elif event == "timeout":
        assert f"timed out after {TIMEOUT} s" in job.finish(1).stderr
    elif event == "crash":
        os.kill(int(pid_file.read_text()), signal.SIGKILL)
        assert "because worker 1 on b ended with status 137 (SIGKILL)" in job.finish(1).stderr
    elif event == "sigkill":
        job.kill()
    else:
        # The logins that fetch checkpoints are open by then, and idle.
        wait_until(lambda: len(list(lan.root.glob("results/latest/state/checkpoint-*.lock"))) == 2)
        lan.network.cut("a"), lan.network.cut("b")
        (lan.servers["b"].home / "cut").touch()
        assert re.search("because [ab]: (the connection was lost|it gave no answer)", job.finish(1).stderr)
    if event not in ("sigkill", "cut link"):
        assert not running(lan, "sleep 601"), "the controller returned before the gang had gone"
    wait_until(lambda: set(lan.processes()) == neighbours, lambda: f"an end of {lan.processes()}")

    for pid in running(lan, "sleep 700"):
        os.kill(pid, signal.SIGTERM)


def test_the_next_contact_ends_what_a_killed_agent_and_supervisor_left(fleet):
    fleet.add_nodes(a=1)
    job = fleet.start("launch", "--cmd", TREE)
    wait_until(lambda: running(fleet, "sleep 601") and running(fleet, "sleep 602"))
    ours = [pid for pid, line in fleet.processes().items() if "fabfleet_agent.agent.server" in line]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in ours:
            os.kill(pid, number)
    job.finish(1)
    assert running(fleet, "sleep 601")
    fleet.run("status")
    assert not running(fleet, "sleep 601") | running(fleet, "sleep 602")


def test_a_closed_pipe_ends_the_gang(fleet):
    fleet.add_nodes(a=1)
    done = fleet.run("launch", "--cmd", "yes", program=["sh", "-c", '"$@" | head -n 5000', "sh", *FABFLEET])
    assert done.stdout.endswith("[a worker 0] y\n")
    fleet.assert_no_processes()
