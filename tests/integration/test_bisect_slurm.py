"""What `bisect` does on Slurm alone."""

import os
import sys

import pytest

from support.fleet import BIN, FABFLEET, REPOSITORY
from support.rental import write_program
from support.waiting import AMPLE_SECONDS, need, wait_until


def first_log(lan):
    return (lan.root / "bisect-out" / "trial-000.log").read_text()


def test_a_bystanders_job_on_the_same_nodes_survives_a_hang(lan, start_slurm):
    slurm = start_slurm("n1")
    bystander = slurm.submit("sleep 600")
    wait_until(lambda: slurm.jobs() == {bystander: "RUNNING"})
    flags = ["--cmd", "sleep 600", "--trial-timeout-sec", "1", "--scancel-user-on-hang"]
    done = lan.run("bisect", "--json", "-p", "main", "--nodelist", "n1", *flags, expect=1)
    assert [trial["status"] for trial in done.json["trials"]] == ["hang"]
    assert slurm.unfinished_jobs() == {bystander: "RUNNING"}
    assert not (lan.root / "hosts.yaml").exists()


def test_time_in_the_queue_is_no_hang(lan, start_slurm):
    slurm = start_slurm("n1", cpus=1)
    blocker = slurm.submit("sleep 600")
    wait_until(lambda: slurm.jobs() == {blocker: "RUNNING"})
    flags = ["--engine", "slurm", "--nodelist", "n1", "--cmd", "true", "--trial-timeout-sec", AMPLE_SECONDS]
    running = lan.start("bisect", "--json", *flags)
    running.wait_for_text("waits in Slurm's queue")
    wait_until(lambda: int(slurm.run("squeue", "-h", "-tpending", "-OPendingTime")) > AMPLE_SECONDS + 1)
    slurm.run("scancel", blocker)
    (trial,) = running.finish().json["trials"]
    assert trial["status"] == "pass" and trial["queued_s"] > AMPLE_SECONDS


def test_ctrl_c_takes_a_waiting_trial_out_of_the_queue(lan, start_slurm):
    slurm = start_slurm("n1", cpus=1)
    blocker = slurm.submit("sleep 600")
    wait_until(lambda: slurm.jobs() == {blocker: "RUNNING"})
    running = lan.start("bisect", "--engine", "slurm", "--nodelist", "n1")
    running.wait_for_text("waits in Slurm's queue")
    running.interrupt()
    assert "VERDICT: inconclusive" in running.finish(130).stdout
    assert slurm.active_jobs() == {blocker: "RUNNING"}


def test_a_drained_node_is_a_suspect_and_not_an_endless_wait(lan, start_slurm):
    slurm = start_slurm("n1", "n2")
    slurm.run("scontrol", "update", "node=n2", "state=drain", "reason=bad DIMM")
    done = lan.run("bisect", "--engine", "slurm", "--nodelist", "n[1-2]", expect=1)
    assert "Slurm has n2 as drained (bad DIMM)" in done.stdout
    assert done.stdout.endswith("SUSPECT_NODES: n2\n")


def test_a_node_drained_while_its_trial_waits_ends_that_wait(lan, start_slurm):
    slurm = start_slurm("n1", cpus=1)
    blocker = slurm.submit("sleep 600")
    wait_until(lambda: slurm.jobs() == {blocker: "RUNNING"})
    running = lan.start("bisect", "--json", "--engine", "slurm", "--nodelist", "n1")
    running.wait_for_text("waits in Slurm's queue")
    slurm.run("scontrol", "update", "node=n1", "state=drain", "reason=fan")
    assert running.finish(1).json["trials"][0]["reason"] == "Slurm has n1 as draining (fan)"
    assert slurm.active_jobs() == {blocker: "RUNNING"}


def test_a_node_that_hangs_before_any_task_starts_is_a_hang(lan, start_slurm):
    gate = lan.folder / "gate"
    prolog = lan.folder / "prolog"
    prolog.write_text(f"#!/bin/sh\nuntil [ -e {gate} ]; do /bin/sleep 0.1; done\n")
    prolog.chmod(0o755)
    slurm = start_slurm("n1", config=f"Prolog={prolog}")
    running = lan.start("bisect", "--json", "-p", "main", "--nodelist", "n1", "--trial-timeout-sec", "1")
    wait_until(lambda: slurm.jobs("completing,cancelled"))
    gate.touch()
    assert [trial["status"] for trial in running.finish(1).json["trials"]] == ["hang"]


def test_the_primus_preset_asks_for_its_resources_and_inherits_the_environment(lan, start_slurm):
    start_slurm("n1", cpus=128, gpus=8)
    runner = """#!/bin/sh
        echo "$PWD|$VENV_ACTIVATE|$MINE|$GPUS_PER_NODE|$*"
        squeue -h -j "$SLURM_JOB_ID" -o '%P %C %b %l'
    """
    lan.write("runner/primus-cli", runner).chmod(0o755)
    env = {"VENV_ACTIVATE": "/venv/activate", "MINE": "a, b"}
    lan.run("bisect", "--preset", "primus", "--nodelist", "n1", env=env)
    arguments = "direct -- preflight --perf-test --report-file-name trial-000"
    assert f"n1: {lan.root}|/venv/activate|a, b|8|{arguments}\nn1: main 128 gres:gpu:8 45:00\n" in first_log(
        lan
    )


def test_the_slurm_flags_reach_the_job_under_the_stock_inv(lan, start_slurm):
    start_slurm("n1", gpus=2, config="PartitionName=other Nodes=ALL")
    flags = ["-p", "other", "--slurm-time", "1:30:00", "--cpus-per-task", "2", "--gpus-per-node", "1"]
    command = 'squeue -h -j $SLURM_JOB_ID -o "%P %C %b %l $GPUS_PER_NODE"'
    lan.run("bisect", "--nodelist", "n1", *flags, "--cmd", command, program=[BIN / "inv", "-r", REPOSITORY])
    assert "n1: other 2 gres:gpu:1 1:30:00 1\n" in first_log(lan)


def test_a_site_that_counts_no_gpus_is_asked_for_none(lan, start_slurm):
    start_slurm("n1")
    done = lan.run("bisect", "--nodelist", "n1", "--gpus-per-node", "4", "--cmd", "[ $GPUS_PER_NODE = 4 ]")
    assert "Slurm counts no GPUs" in done.stderr


def test_srun_runs_on_the_login_node_and_in_its_workdir(lan, start_slurm):
    slurm = start_slurm("n1", "n2", login="gate")
    workdir = slurm.shared / lan.root.name
    flags = [
        "bisect",
        "--login",
        "gate",
        "--nodelist",
        "n[1-2]",
        "--runner",
        "check",
        "--preflight-env",
        "A=1,2",
    ]
    assert "was not found on gate" in lan.run(*flags, expect=2).stderr
    workdir.mkdir()
    (workdir / "check").write_text('#!/bin/sh\necho "$SLURM_SUBMIT_HOST $PWD $A"; [ $(hostname) = n1 ]\n')
    (workdir / "check").chmod(0o755)
    assert lan.run(*flags, expect=1).stdout.endswith("SUSPECT_NODES: n2\n")
    assert f"n2: gate {workdir} 1,2\n" in first_log(lan)


def test_inside_an_allocation_a_hang_ends_its_step_and_not_the_callers_job(lan, start_slurm):
    start_slurm("n1", "n2")
    script = '"$@" bisect --engine slurm --cmd "sleep 600" --trial-timeout-sec 1; squeue -h -o "job %T"'
    done = lan.run("-wn2", "sh", "-c", script, "sh", *FABFLEET, program=["salloc"])
    assert "N= 1 HANG  nodes=n2" in done.stdout and done.stdout.endswith("job RUNNING\n")


def test_what_slurm_refuses_is_shown_in_its_words_and_earlier_results_stay(lan, start_slurm):
    start_slurm("n1")
    summary = lan.write("bisect-out/summary.txt", "earlier")
    for flags, words in [
        (["--nodelist", "n1", "-p", "nowhere"], "Invalid partition name specified"),
        (["--nodelist", "n1", "--cpus-per-task", "999"], "never start the trial (PartitionConfig)"),
        (["--nodelist", "n[1-3]", "--engine", "slurm"], "Slurm has no node n[2-3]"),
    ]:
        assert words in lan.run("bisect", *flags, expect=2).stderr
    assert list(summary.parent.iterdir()) == [summary] and summary.read_text() == "earlier"


# Slurm's own --clusters needs an accounting database. These stand in for a site whose default cluster is empty.
TWO_CLUSTERS = """cluster=$SLURM_CLUSTERS; unset SLURM_CLUSTERS
for word; do shift; case $word in --clusters=*) cluster=${{word#*=}};; *) set -- "$@" "$word";; esac; done
echo "{name} $cluster" >> {calls}
[ "$cluster" = far ] || exit 0
case {name} in sinfo|squeue) echo "CLUSTER: far"; esac
exec {real} "$@"
"""


def test_every_program_asks_the_cluster_that_the_directives_name(lan, start_slurm):
    slurm = start_slurm("n1")
    programs, calls = ("scancel", "sinfo", "squeue", "srun"), slurm.shared / "calls"
    for name in programs:
        write_program(lan.folder / "bin" / name, TWO_CLUSTERS.format(name=name, calls=calls, real=need(name)))
    env = {"PATH": f"{lan.folder}/bin:{os.environ['PATH']}"}
    flags = ["--engine", "slurm", "--nodelist", "n1", "--cmd", "sleep 600", "--trial-timeout-sec", "1"]
    lan.configure(slurm={"directives": ["--clusters=far"]})
    done = lan.run("bisect", "--json", *flags, env=env, expect=1)
    assert [trial["status"] for trial in done.json["trials"]] == ["hang"] and not slurm.unfinished_jobs()
    assert set(calls.read_text().splitlines()) == {f"{name} far" for name in programs}
    lan.configure(slurm={"directives": ["-M near,far"]})
    assert "the nodes of one cluster" in lan.run("bisect", *flags, env=env, expect=2).stderr


@pytest.mark.parametrize("login", [False, True])
def test_a_missing_srun_is_named(fleet, login):
    if login:
        fleet.add_node("gate", env={"PATH": "/nowhere"}, python=sys.executable)
    flags, env = (["--login", "gate"], {}) if login else ([], {"PATH": "/nowhere"})
    done = fleet.run("bisect", "--engine", "slurm", "--nodelist", "n1", *flags, env=env, expect=2)
    assert (
        "srun" in done.stderr and f"not on the PATH of {'gate' if login else 'this machine'}" in done.stderr
    )
    assert not (fleet.root / "bisect-out").exists()
