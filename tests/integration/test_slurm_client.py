import sys

import pytest

from support.fleet import REPOSITORY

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
