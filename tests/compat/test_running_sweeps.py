"""Sweeps that a release left running, under today's controller."""


def test_a_detached_sweep_is_watched_to_its_end(fleet, trace, release):
    fleet.add_nodes(a=2)
    fleet.run("scatter", "--detach", "--configs", trace.sweep(4, trace.gate()), program=release.program)
    trace.wait_for("start", 2)
    trace.open()
    fleet.run("watch")
    trace.assert_complete(4)
    assert trace.starts() == dict.fromkeys(range(4), 1)
