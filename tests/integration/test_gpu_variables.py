"""A node's `gpus` reaches every kind of task, in its vendor's own variables."""

import os
import subprocess

import pytest

from fabfile.common.gpu_variables import gpu_exports, gpu_variables

NVIDIA = {"CUDA_VISIBLE_DEVICES": "2,5", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
AMD = {"ROCR_VISIBLE_DEVICES": "2,5", "HIP_VISIBLE_DEVICES": "0,1"}

pytestmark = pytest.mark.skipif(
    any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd"])), reason="a real driver decides the vendor"
)


def install(folder, tool):
    (folder / tool).write_text("#!/bin/sh\n")
    (folder / tool).chmod(0o755)


@pytest.mark.parametrize(
    ("tool", "expected"),
    [
        ("nvidia-smi", NVIDIA),
        ("amd-smi", AMD),
        ("rocm-smi", AMD),
        ("other", NVIDIA | {"ROCR_VISIBLE_DEVICES": "2,5"}),
    ],
)
def test_python_and_sh_set_only_the_vendors_variables(tmp_path, tool, expected):
    install(tmp_path, tool)
    env = {"PATH": str(tmp_path)}
    assert gpu_variables(["2", "5"], env) == expected
    printed = subprocess.check_output(
        ["/bin/sh", "-c", gpu_exports(["2", "5"], {}) + "/usr/bin/env"], env=env
    )
    assert dict(line.split("=") for line in printed.decode().splitlines() if "_DEVICE" in line) == expected


def test_every_task_sees_the_nodes_gpus_unless_its_env_says_otherwise(fleet):
    install(fleet.folder, "nvidia-smi")
    login = {"PATH": f"{fleet.folder}:/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": "0"}
    fleet.add_node("a", gpus=[2, 5], login_env=login)
    seen = fleet.folder / "seen"
    note = f"echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $ROCR_VISIBLE_DEVICES >> '{seen}'"
    fleet.run("exec", "--cmd", note)
    with fleet.write("typed", note + "\n").open() as typed:
        fleet.run("shell", stdin=typed)
    fleet.run("launch", "--cmd", note)
    fleet.run("launch-workers", "--attach", "--cmd", note)
    fleet.run("bisect", "--cmd", note)
    assert set(seen.read_text().splitlines()) == {"2,5 PCI_BUS_ID"}
    assert len(seen.read_text().splitlines()) >= 5
    seen.unlink()
    fleet.write("none.yaml", {"command": note})
    fleet.write("one.yaml", {"command": note, "gpus": 1})
    fleet.run("scatter", "--configs", "none.yaml", "one.yaml")
    assert sorted(seen.read_text().splitlines()) == ["2 PCI_BUS_ID", "2,5 PCI_BUS_ID"]
    seen.unlink()
    fleet.configure(project={"env": {"CUDA_VISIBLE_DEVICES": "7"}})
    fleet.run("exec", "--cmd", note)
    fleet.run("launch", "--cmd", note)
    assert seen.read_text().splitlines() == ["7 PCI_BUS_ID"] * 2
