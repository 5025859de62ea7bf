import sys

import pytest

from fabfile.errors import InputError
from fabfile.inventory.inventory import Inventory
from fabfile.inventory.slurm_settings import read_slurm_settings
from support.fleet import REPOSITORY


def settings(tmp_path, text):
    path = tmp_path / "hosts.yaml"
    path.write_text(f"nodes: {{gate: {{enabled: false}}}}\nslurm:\n  {text}\n")
    return read_slurm_settings(Inventory(path))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("time: 12:00:00", ["--time=12:00:00"]),
        ("time: 90", ["--time=01:30:00"]),
        ("time: 5:30", ["--time=00:05:30"]),
        ("time: 2-12", ["--time=60:00:00"]),
        ("time: 1h30m", ["--time=01:30:00"]),
        ("memory: 1.5GB", ["--mem=1536M"]),
        ("memory: 0", ["--mem=0M"]),
        ("gpus: a100:2", ["--gres=gpu:a100:2"]),
        ("gpus: 0", []),
        ("partition: [a, b]", ["--partition=a,b"]),
        ("directives: ['#SBATCH -q long', '--comment=\"a b\"']", ["-q", "long", "--comment=a b"]),
        ("directives: {qos: long, exclusive: true, requeue: false}", ["--qos=long", "--exclusive"]),
    ],
)
def test_settings_become_slurms_options(tmp_path, text, options):
    assert settings(tmp_path, text).options() == options


@pytest.mark.parametrize(
    "text", ["time: soon", "time: 0", "memory: lots", "gpus: -1", "directives: [qos long]", "partion: a"]
)
def test_a_wrong_setting_names_its_line(tmp_path, text):
    with pytest.raises(InputError, match=r"hosts\.yaml:3"):
        settings(tmp_path, text)


def test_a_login_node_may_be_switched_off_for_other_work(tmp_path):
    assert settings(tmp_path, "login: gate").login.alias == "gate"


CLIENT = f"""
import json, sys, time
sys.path.insert(0, {str(REPOSITORY)!r})
from fabfile.inventory.inventory import find_inventory
from fabfile.transport.slurm import Slurm, SlurmError
from fabfile.inventory.slurm_settings import read_slurm_settings

inventory = find_inventory(None)
with Slurm(inventory, read_slurm_settings(inventory).login) as slurm:
    script = "#!/bin/sh\\nexec sleep 600\\n"
    try:
        slurm.submit(script, ["--partition=nowhere"])
    except SlurmError as error:
        refusal = str(error)
    job = slurm.submit(script, ["--job-name=mine", "--array=0-2", "--output=/dev/null", "--gres=gpu:1"])
    while sum(task.state == "RUNNING" for task in slurm.jobs("mine")) < 2:
        time.sleep(0.1)
    slurm.cancel([job, "99999"])
    while not all(task.ended for task in slurm.jobs("mine")):
        time.sleep(0.1)
    tasks = sorted((task.id == job, task.task, task.state) for task in slurm.jobs("mine"))
    print(json.dumps([slurm.run("hostname").strip(), refusal, slurm.max_array_size(), tasks]))
"""


@pytest.mark.parametrize("login", [None, "gate"])
def test_an_array_is_submitted_listed_and_cancelled(lan, start_slurm, login):
    slurm = start_slurm("n1", "n2", gpus=1, max_array_size=7, login=login)
    bystander = slurm.submit("sleep 600")
    done = lan.run("-c", CLIENT, program=[sys.executable], env={"SQUEUE_PARTITION": "other"})
    host, refusal, limit, tasks = done.json
    assert (host, limit) == (login or "controller", 7)
    assert "Invalid partition name specified" in refusal
    assert tasks == [[True, task, "CANCELLED"] for task in range(3)]
    assert slurm.active_jobs() == {bystander: "RUNNING"}
