"""A released pool that is too old for a round finishes its running cells, and today's pool takes over."""

import pytest
from compat.test_running_sweeps import detach, pool_of, sweep

from support import processes
from support.sweeps import journal, pools
from support.waiting import wait_until


@pytest.fixture
def old_pool(fleet, trace, release):
    """It runs cells 0 and 1, and has two more queued. The file then gets six cells and needs a newer pool."""
    fleet.add_nodes(a=2)
    work = f"[ $i -gt 1 ] || {trace.gate()}"
    detach(fleet, release, sweep(trace, 4, work, cost="10 - i"))
    trace.wait_for("start", 2)
    work += """; echo '{"square":' $((i * i)) '}' > {out}/result.json"""
    sweep(trace, 6, work, cost="10 - i", result_file="result.json")
    return pool_of(trace, 0)


def assert_replaced(trace, old_pool):
    trace.assert_complete(6)
    assert trace.starts() == dict.fromkeys(range(6), 1)
    assert [pool_of(trace, i) == old_pool for i in range(6)] == [True] * 2 + [False] * 4
    assert trace.most_at_once() == {"a": 2}
    assert not processes.is_alive(old_pool)


def test_it_is_replaced_under_an_attached_controller(fleet, trace, old_pool):
    resuming = fleet.start("resume")
    wait_until(lambda: journal(fleet, "a").read_text().count('["add",5,') == 1)
    trace.open()
    assert "a: its pool is too old for this round" in resuming.finish().stderr
    assert_replaced(trace, old_pool)


def test_it_is_replaced_with_no_controller(fleet, trace, old_pool):
    fleet.run("resume", "--detach")
    (shown,) = fleet.run("status", "--json").json["runs"]
    assert (shown["running"], shown["queued"]) == (2, 4)
    trace.open()
    trace.wait_for("end", 6)
    wait_until(lambda: not pools(fleet))
    fleet.run("collect")
    assert_replaced(trace, old_pool)


def test_another_controller_takes_up_a_drain(fleet, trace, old_pool):
    resuming = fleet.start("resume")
    wait_until(lambda: len(pools(fleet)) == 2)
    resuming.kill()
    watching = fleet.start("watch")
    watching.wait_for_text("a: its pool is too old")
    assert len(pools(fleet)) == 2
    trace.open()
    watching.finish()
    assert_replaced(trace, old_pool)


def test_the_new_pool_reruns_the_cells_of_an_old_one_that_is_killed(fleet, trace, old_pool):
    fleet.run("resume", "--detach")
    processes.kill([old_pool])
    trace.wait_for("start", 4)
    trace.open()
    fleet.run("watch")
    trace.assert_complete(6)
    assert sorted(i for _, i in trace.events("end")) == list(range(6))


def test_stop_ends_both_pools(fleet, trace, old_pool):
    fleet.run("resume", "--detach")
    assert len(pools(fleet)) == 2
    fleet.run("stop")
    assert not pools(fleet)
    assert trace.starts() == {0: 1, 1: 1}
