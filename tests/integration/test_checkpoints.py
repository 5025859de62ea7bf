"""A cell's `{checkpoint}` and `grace`, through every way in which an attempt can end."""

import shutil

import pytest

from fabfile import Cluster, InputError
from support import processes
from support.sweeps import Trace, kill_pool
from support.waiting import wait_until

LOAD = 'saved={checkpoint}/saved; save() { echo "$1" >> "$saved"; }; '


def fetched(fleet, name):
    try:
        return (fleet.root / f"results/latest/checkpoints/{name}/saved").read_text().split()
    except FileNotFoundError:
        return []


def kept(fleet, name):
    return (fleet.root / f"results/latest/cells/{name}/saved").read_text().split()


def test_it_survives_a_retry_a_timeout_and_a_stop_and_follows_the_cell_to_another_node(fleet, trace):
    fleet.add_nodes(a=1, b=1)
    # The last save takes longer than a cell has without `grace`.
    work = f"""{LOAD}
        case $(tail -n 1 "$saved") in
        "") save failed; exit 1;;
        failed) trap 'save timed-out; exit 0' TERM; sleep 600 & wait;;
        timed-out) trap 'sleep 3.5; save stopped; exit 0' TERM; touch '{trace.folder}/ready'; sleep 600 & wait;;
        esac; cp "$saved" {{out}}"""
    sweep = trace.sweep(1, work, retries=1, timeout=1, grace="1m")
    fleet.run("scatter", "--nodes", "a", "--configs", sweep, expect=1)
    assert [(row["status"], row["resumed"]) for row in fleet.rows()] == [("timeout", True)]
    assert fetched(fleet, "c0") == ["failed", "timed-out"]

    trace.sweep(1, work, grace="1m")
    fleet.run("resume", "--nodes", "b", "--detach")
    wait_until((trace.folder / "ready").exists)
    fleet.run("stop")
    assert fetched(fleet, "c0") == ["failed", "timed-out", "stopped"]

    fleet.run("resume", "--nodes", "a")  # which still has an older copy
    (row,) = trace.assert_complete(1)
    assert (row["node"], row["resumed"], row["restarted"]) == ("a", True, False)
    assert kept(fleet, "c0") == ["failed", "timed-out", "stopped"]
    assert fetched(fleet, "c0") == []
    assert ",resumed,restarted," in (fleet.root / "results/latest/results.csv").read_text()


def test_when_a_node_is_lost_its_cells_go_on_from_the_last_whole_copy(lan):
    trace = Trace(lan)
    lan.configure(ssh={"connect_timeout": 2})
    lan.add_nodes(a=2)
    lan.add_node("b", slots=2, enabled=False)
    half = f"""exec 3>> "$saved"; echo half >&3; touch '{trace.folder}/saving'"""
    work = f"""{LOAD}
        if [ {{node}} = a ]; then
            if [ $i = 0 ]; then save whole; {trace.gate("save-again")}; {half}; fi
            {trace.gate()}
        fi; [ $i = 1 ] || cp "$saved" {{out}}"""
    running = lan.start("scatter", "--verbose", "--configs", trace.sweep(2, work))
    wait_until(lambda: fetched(lan, "c0") == ["whole"] and len(trace.starts()) == 2)
    trace.open("save-again")
    wait_until((trace.folder / "saving").exists)
    running.wait_for_text("c0 is saving")
    lan.configure(nodes={"b": {"slots": 2}})
    lan.servers["a"].stop()
    processes.kill(set(lan.processes()) & set(processes.sharing_a_network_with([lan.network.hosts["a"].pid])))
    running.finish()
    rows = trace.assert_complete(2)
    assert [(row["node"], row["resumed"], row["restarted"]) for row in rows] == [
        ("b", True, False),
        ("b", False, True),
    ]
    assert kept(lan, "c0") == ["whole"]


def test_it_survives_a_restart_of_the_node_and_a_parameter_of_that_name_wins(fleet, trace):
    fleet.add_local("a", slots=2)
    work = f"""{LOAD}[ -e "$saved" ] || {{ save first; {trace.gate()}; }}; cp "$saved" {{out}}"""
    fleet.write("own.yaml", {"command": "echo {checkpoint}", "name": "own", "params": {"checkpoint": 7}})
    fleet.run("scatter", "--detach", "--configs", trace.sweep(1, work), "own.yaml")
    wait_until(lambda: list(fleet.workdir("a").glob(".fabfleet/runs/*/a/checkpoints/*/saved")))
    kill_pool(fleet, "a")
    fleet.run("watch")
    own, row = fleet.rows()
    assert (row["attempts"], row["resumed"]) == (2, True)
    assert own["result"] == 7 and "resumed" not in own


def test_slurm_requeues_a_cell_at_the_time_limit_and_after_preemption(lan, start_slurm):
    trace = Trace(lan)
    config = (
        "PreemptType=preempt/partition_prio\nPreemptMode=REQUEUE\n"
        "PartitionName=urgent Nodes=ALL PriorityTier=10\n"
        "PartitionName=cancels Nodes=ALL PreemptMode=CANCEL"
    )
    slurm = start_slurm("n1", cpus=1, login="gate", config=config)
    lan.env["TOKEN"] = "s3cret"
    work = f"""{LOAD}[ "$TOKEN" = s3cret ] || exit 1
        n=$(cat "$saved" | wc -l); trap 'save $n; exit 0' TERM; touch '{trace.folder}'/ready-$n
        [ $n = 3 ] || {{ sleep 600 & wait; }}; cp "$saved" {{out}}"""
    notify = f"echo {{ok}} $TOKEN $(hostname) >> '{trace.folder}/notified'"
    sweep = trace.sweep(1, work, grace="1m", slurm={"time": 1}, pass_env=["TOKEN"], notify=notify)
    lan.run("scatter", "--engine", "slurm", "--detach", "--configs", sweep)
    (task,) = slurm.jobs()

    def start_again(number, *changes):
        saved = slurm.shared.glob("*/.fabfleet/runs/*/slurm/checkpoints/0/saved")
        wait_until(
            lambda: slurm.jobs()[task] == "PENDING" and (trace.folder / f"ready-{number - 1}").exists()
        )
        assert len(next(saved).read_text().split()) == number
        slurm.run("scontrol", "update", f"JobId={task}", "TimeLimit=60", *changes)
        # Slurm would wait two minutes. It refuses a start within the second in which the last run ended.
        slurm.run("scontrol", "update", f"JobId={task}", "StartTime=now+2")
        wait_until((trace.folder / f"ready-{number}").exists, slurm.logs)

    start_again(1)
    slurm.submit("true", "--partition=urgent")
    start_again(2, "Partition=cancels")
    slurm.submit("true", "--partition=urgent")
    start_again(3)
    wait_until(lambda: not slurm.active_jobs())
    assert "notify was run on n1" in lan.run("collect").stderr
    assert (trace.folder / "notified").read_text() == "1 s3cret n1\n"
    (row,) = trace.assert_complete(1)
    assert (row["attempts"], row["resumed"], kept(lan, "c0")) == (4, True, ["0", "1", "2"])


def test_on_slurm_stop_allows_the_grace_and_a_task_that_cannot_get_on_is_not_requeued(lan, start_slurm):
    trace, slurm = Trace(lan), start_slurm("n1", cpus=3)
    lan.env["TOKEN"] = "s3cret"
    # The site's KillWait is 2 s.
    work = f"{LOAD}trap 'sleep 3; save stopped; exit 0' TERM; touch '{trace.folder}/ready'; sleep 600 & wait"
    lan.write("idle.yaml", {"command": ": {checkpoint}; sleep 600", "grace": 60, "slurm": {"time": 1}})
    lan.write("bare.yaml", {"command": "true", "pass_env": "TOKEN", "slurm": {"directives": "--export=NONE"}})
    sweeps = trace.sweep(1, work, grace=60), "idle.yaml", "bare.yaml"
    lan.run("scatter", "--engine", "slurm", "--detach", "--configs", *sweeps)
    wait_until(lambda: (trace.folder / "ready").exists() and len(slurm.active_jobs()) == 1)
    said = "".join(path.read_text() for path in lan.root.glob(".fabfleet/runs/*/slurm/arrays/*/0.out"))
    assert "so it was not requeued" in said and "Slurm did not hand TOKEN to the job" in said
    lan.run("stop")
    assert (fetched(lan, "c0"), lan.rows(), slurm.active_jobs()) == (["stopped"], [], {})


def test_a_function_has_one_too_and_clean_keeps_what_is_only_on_a_node(inside):
    inside.add_local("a")
    inside.write(
        "cell.py",
        "def count(checkpoint):\n"
        "    done = len(list(checkpoint.iterdir()))\n"
        "    (checkpoint / str(done)).touch()\n"
        "    assert done == 2\n"
        "    return done\n",
    )
    sweep = {"function": "cell.py:count", "name": "f", "retries": 1}
    with pytest.raises(InputError, match="does not go with --engine dask"):
        Cluster().scatter(sweep, engine="dask")
    run = Cluster().scatter(sweep, wait=True, progress=False)
    shutil.rmtree(run.folder / "checkpoints")
    run.clean()
    assert not list(inside.workdir("a").glob(".fabfleet/runs/*"))
    (row,) = run.resume(wait=True, progress=False).rows()
    assert (row["result"], row["resumed"]) == (2, True)
