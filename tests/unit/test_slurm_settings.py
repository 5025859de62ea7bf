import pytest

from fabfile.errors import InputError
from fabfile.inventory.inventory import Inventory
from fabfile.inventory.slurm_settings import read_slurm_settings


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
