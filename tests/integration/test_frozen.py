"""Nodes whose sshd answers while their Python processes are frozen, and nodes that allow few open files."""

import fcntl
import os
import re
import resource
import signal
from pathlib import Path

import pytest


def frozen_on(fleet, alias, with_agent):
    """Stops the node's pool, and its agent too if asked. Returns their pids."""
    home = str(fleet.servers[alias].home)
    lines = fleet.processes()
    pids = [pid for pid, line in lines.items() if ".pool import" in line and home in line]
    if with_agent:
        agents = [pid for pid, line in lines.items() if "server import serve" in line]
        pids += [pid for pid in agents if f"HOME={home}\0" in Path(f"/proc/{pid}/environ").read_text()]
    assert len(pids) == 1 + with_agent
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    return pids


@pytest.mark.parametrize("with_agent", [True, False], ids=["agent and pool", "pool only"])
def test_a_frozen_node_is_named_and_its_cells_move(fleet, trace, with_agent):
    fleet.configure(ssh={"connect_timeout": 1})
    fleet.add_nodes(a=1, cold=2)
    running = fleet.start("scatter", "--configs", trace.sweep(6, trace.gate("gate-{node}").replace("'", '"')))
    trace.wait_for("start", 2, "cold")
    frozen = frozen_on(fleet, "cold", with_agent)
    trace.open("gate-a")
    done = running.finish()
    assert re.search(r"cold: (its pool \(process \d+\) has been stopped|a process there holds)", done.text)
    assert {row["node"] for row in trace.assert_complete(6)} == {"a"}
    trace.open("gate-cold")
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)


def test_many_slots_run_at_once_under_a_low_limit_on_open_files(fleet, trace):
    fleet.add_node("a", slots=160)
    server = fleet.servers["a"]
    resource.prlimit(server._process.pid, resource.RLIMIT_NOFILE, (256, 4096))
    assert fleet.run("exec", "--cmd", "ulimit -Sn").stdout.split()[-1] == "256"
    gate = trace.folder / "gate"
    with gate.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        running = fleet.start("scatter", "--configs", trace.sweep(160, f"flock -s '{gate}' true"))
        trace.wait_for("start", 160)
    running.finish()
    trace.assert_complete(160)
    assert trace.most_at_once() == {"a": 160}
