"""What a sweep does when its first cells fail."""

from support.sweeps import run_info


def test_the_cause_is_named_while_the_rest_still_run(fleet, trace):
    fleet.add_local("here", slots=1)
    fleet.write(".gitignore", "data/\n")
    fleet.write("data/x.csv", "1\n")
    trace.sweep(5, f"[ $i -lt 3 ] || {{ {trace.gate()}; }}; cat data/x.csv || exit")
    running = fleet.start("scatter", "--configs", "sweep.yaml", "--run", "study")
    running.wait_for_text("stop --run study")
    assert "The first 3 cells all failed alike, on here: cat: data/x.csv: No such file" in running.text
    assert "Likely cause: sync left out data/" in running.text
    trace.open()
    assert running.finish(1).text.count("all failed alike") == 1


def test_max_failures_stops_each_round_that_has_it(fleet, trace):
    fleet.add_local("here", slots=1)
    trace.sweep(6, f"[ $i = 1 ] || [ $i = 2 ] && exit 3; [ $i = 0 ] || {{ {trace.gate()}; }}")
    assert (
        "--max-failures"
        in fleet.run("scatter", "--configs", "sweep.yaml", "--max-failures", 0, expect=2).stderr
    )
    done = fleet.run("scatter", "--configs", "sweep.yaml", "--max-failures", 2, expect=1)
    assert "Stopping the run, since --max-failures is 2" in done.stderr and "all failed" not in done.stderr
    assert [row["status"] for row in fleet.rows()] == ["ok", "failed", "failed"]
    assert run_info(fleet)["state"] == "stopped"
    fleet.assert_no_processes()

    # The failures of the first round do not count against the second.
    trace.open()
    assert "Stopping" not in fleet.run("resume", "--max-failures", 3, expect=1).stderr
    assert [row["status"] for row in fleet.rows()].count("ok") == 4


def test_a_node_stops_by_itself_when_nobody_watches(fleet, trace):
    fleet.add_local("here", slots=1)
    trace.sweep(200, f"{trace.gate()}; exit 3", retries=1)
    fleet.run("scatter", "--configs", "sweep.yaml", "--max-failures", 2, "--detach")
    trace.open()
    fleet.assert_no_processes()
    assert "Stopping the run" in fleet.run("watch", expect=1).stderr
    assert [(row["status"], row["attempts"]) for row in fleet.rows()] == [("failed", 2)] * 2
    assert run_info(fleet)["state"] == "stopped"
