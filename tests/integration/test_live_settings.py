"""Edits to a node's settings in hosts.yaml reach its running pool."""

import json
import sys

from support.sweeps import journal, pools
from support.waiting import wait_until


def wait_for_settings(fleet, **wanted):
    def latest():
        events = map(json.loads, journal(fleet, "a").read_text().split("\n")[:-1])
        settings = [event[1] for event in events if event[0] == "round"][-1]
        return {key: settings[key] for key in wanted}

    wait_until(lambda: latest() == wanted, lambda: f"{wanted}, not {latest()}")


def test_slots_grow_and_shrink_under_a_controller_and_on_watch(fleet, trace):
    fleet.add_nodes(a=1)
    gates = f"until [ -e '{trace.folder}'/gate-$((i / 4)) ]; do sleep 0.05; done"
    running = fleet.start("scatter", "--configs", trace.sweep(8, gates, cost="9 - i"))
    trace.wait_for("start", 1)
    pool = pools(fleet)
    fleet.configure(nodes={"a": {"slots": 2}})
    trace.wait_for("start", 2)
    running.kill()
    fleet.configure(nodes={"a": {"slots": 4}})
    running = fleet.start("watch")
    trace.wait_for("start", 4)
    fleet.configure(nodes={"a": {"slots": 1}})
    wait_for_settings(fleet, slots=1)
    assert pools(fleet) == pool
    trace.open("gate-1")
    trace.open("gate-0")
    assert "a:" not in running.finish().stderr.replace(
        " on a: ", ""
    )  # as a progress line names a cell's node
    trace.assert_complete(8)
    assert trace.most_at_once() == {"a": 4}
    after_the_first_four = [line.split()[0] for line in trace.file.read_text().splitlines()[8:]]
    assert after_the_first_four == ["start", "end"] * 4


def test_gpus_env_and_python_reach_the_cells_that_start_afterwards(fleet, trace):
    fleet.add_node("a", gpus=[0], env={"COLOUR": "red"})
    work = f'{trace.gate()}; echo "$CUDA_VISIBLE_DEVICES $COLOUR" {{python}} > {{out}}/seen'
    running = fleet.start("scatter", "--configs", trace.sweep(2, work, gpus=1, cost="9 - i"))
    trace.wait_for("start", 1)
    fleet.configure(nodes={"a": {"gpus": [3], "env": {"COLOUR": "blue"}, "python": sys.executable}})
    wait_for_settings(fleet, gpus=["3"])
    trace.open()
    running.finish()
    seen = [(fleet.root / f"results/latest/cells/c{i}/seen").read_text().strip() for i in range(2)]
    assert seen == ["0 red python3", f"3 blue {sys.executable}"]
