"""GPUs in `status` and in sweeps, and what else `status` shows of a node."""

import contextlib
import csv
import json
import os
import pwd
import re
import signal
import subprocess

from support.rental import write_program
from support.sweeps import pools
from support.tmux import Terminal
from support.waiting import wait_until


def test_status_names_who_uses_a_gpu_and_what_loads_the_node(fleet):
    fleet.add_node("a", env={"PATH": f"{fleet.folder}/bin:$PATH"})
    fleet.add_local("b")
    (fleet.root / "results").mkdir()
    (fleet.root / "results/.speeds.json").write_text(json.dumps({"format": 1, "learnt": {"a": 2.504}}))
    me = pwd.getpwuid(os.getuid()).pw_name
    hog = subprocess.Popen(["sh", "-c", "while :; do :; done", "a-secret"])
    try:
        used = f"<processes><process_info><pid>{hog.pid}</pid></process_info></processes>"
        report = f"<nvidia_smi_log><gpu><uuid>x</uuid>{used}</gpu></nvidia_smi_log>"
        write_program(fleet.folder / "bin/nvidia-smi", f"echo 'GPU 0: A100 (UUID: x)'; echo '{report}'")
        a, b = fleet.run("status", "--json").json["nodes"]
        shown = fleet.run("status", "--top", "--nodes", "a").stdout
    finally:
        hog.kill()
        hog.wait()
    assert (a["gpus"], a["speed"], a["top"], b["speed"], b["devices"]) == (["A100"], 2.5, None, None, [])
    assert a["devices"][0]["processes"][0]["user"] == me
    nodes, gpus, top = (table.splitlines()[2:] for table in shown.split("\n\n"))
    assert nodes[0].split()[-1] == "2.5" and gpus[0].split() == ["a", "0", "A100", "?", "of", "?", "?", me]
    assert top and all(line.split()[3].endswith("%") for line in top) and "a-secret" not in shown


def test_a_bad_gpu_is_set_aside_and_rows_name_their_gpus(fleet, trace):
    fleet.add_node("a", slots=4, gpus=[0, 1, 2, 3])
    failed = f"'{trace.folder}'/failed-$i"
    work = (
        f"[ $CUDA_VISIBLE_DEVICES != 2 ] || {{ touch {failed}; exit 1; }}; {trace.gate()}\n"
        f"[ ! -e {failed} ] || {{ {trace.noting_pid(trace.gate('trials'))}; }}"
    )
    running = fleet.start("scatter", "--configs", trace.sweep(16, work, gpus=1))
    trace.wait_for("start", 6)
    trace.open()
    # The three cells that failed pass elsewhere, and the pool hears of all three at once.
    assert len(trace.alive(3)) == 3
    (pool,) = pools(fleet)
    os.kill(pool, signal.SIGSTOP)
    trace.open("trials")
    wait_until(lambda: not trace.alive(3))
    os.kill(pool, signal.SIGCONT)
    assert running.finish().stderr.count("a: GPU 2 is set aside") == 1
    rows = fleet.rows()
    assert {row["status"] for row in rows} == {"ok"} and sum(row["attempts"] for row in rows) >= 16 + 3
    assert {tuple(row["gpus"]) for row in rows} == {("0",), ("1",), ("3",)}
    with (fleet.root / "results/latest/results.csv").open(encoding="utf-8-sig") as file:
        assert [[line["gpus"]] for line in csv.DictReader(file)] == [row["gpus"] for row in rows]


def test_a_terminal_shows_the_nodes_that_have_answered_while_it_waits_for_another(fleet):
    gate = fleet.folder / "gate"
    write_program(
        fleet.folder / "slow-python", f'until [ -e {gate} ]; do sleep 0.05; done; exec python3 "$@"'
    )
    fleet.add_local("quick")
    fleet.add_local("slow", python=str(fleet.folder / "slow-python"))
    with contextlib.closing(Terminal(fleet)) as terminal:
        terminal.type("fabfleet status; echo status=$?")
        assert re.search(r"quick +up", terminal.wait_for("1 of 2 nodes. Waiting for slow"))
        gate.touch()
        screen = terminal.wait_for("status=0")
    assert "Waiting" not in screen and len(re.findall(r"(quick|slow) +up", screen)) == 2
