"""The inventory that --write-hosts writes."""

import json

from fabfile.inventory.inventory import Inventory
from support.rental import TOKEN, rental_fixture  # noqa: F401

RENTED = ("--inventory", "rented.yaml")


def test_status_scatter_and_launch_work_on_the_written_inventory(rental):
    fleet = rental.fleet
    rental.add_node(gpus=2), rental.add_node(gpus=1)
    rental.bootstrap("--write-hosts", "rented.yaml")
    nodes = fleet.run("status", *RENTED, "--json").json["nodes"]
    assert [(node["alias"], node["slots"], len(node["gpus"])) for node in nodes] == [
        ("node0", 2, 2),
        ("node1", 1, 1),
    ]

    fleet.write(
        "sweep.yaml", {"command": 'echo "[$CUDA_VISIBLE_DEVICES]"', "gpus": 1, "grid": {"i": {"range": 6}}}
    )
    fleet.run("scatter", *RENTED, "--configs", "sweep.yaml")
    assert [row["status"] for row in fleet.rows()] == ["ok"] * 6
    placed = {(row["node"], *row["result"]) for row in fleet.rows()}
    assert placed <= {("node0", 0), ("node0", 1), ("node1", 0)} and all(len(place) == 2 for place in placed)

    fleet.run("launch", *RENTED, "--cmd", "touch ~/rank-$RANK-of-$WORLD_SIZE")
    ranks = [sorted(path.name for path in node.home.glob("rank-*")) for node in rental.nodes]
    assert ranks == [["rank-0-of-3", "rank-1-of-3"], ["rank-2-of-3"]]


def test_a_sync_to_the_rentals_leaves_out_the_key_the_manifest_and_what_the_project_excludes(rental):
    fleet, node = rental.fleet, rental.add_node()
    fleet.configure(project={"exclude": ["paper"]})
    fleet.key = fleet.write("keys/rental", fleet.key.read_text())
    fleet.key.chmod(0o600)
    fleet.write("paper/draft.tex", "")
    fleet.write("train.py", "")
    rental.bootstrap("--manifest", rental.save_manifest("job [1].json"), "--write-hosts", "../rented.yaml")
    fleet.run("sync", "--inventory", "../rented.yaml")
    workdir = fleet.workdir(node.server.name)
    assert (workdir / "train.py").exists() and not (workdir / "paper").exists()
    assert not node.files_holding(TOKEN) and not node.files_holding(fleet.key.read_text())


def test_the_projects_settings_are_copied_as_they_were_spelt(rental):
    fleet = rental.fleet
    rental.add_node(gpus=1)
    fleet.write(
        "hosts.yaml",
        f"ssh: {json.dumps(fleet.settings['ssh'])}\nbootstrap: {{settle: 0.1, python: /usr/bin/python3}}\n"
        'Project: {Env: {V: 1.10, W: "a: b"}}\nsweep: {params: {text: "1e-3", rate: 1e-3, none: , on: true}}',
    )
    rental.bootstrap("--write-hosts", "rented.yaml")
    written = Inventory(fleet.root / "rented.yaml")
    node = written.nodes["node0"]
    assert (node.env, node.python, node.gpus) == ({"V": "1.10", "W": "a: b"}, "/usr/bin/python3", ["0"])
    assert written.keys["sweep"].plain() == {
        "params": {"text": "1e-3", "rate": 0.001, "none": None, "on": True}
    }
    assert "Kept" not in rental.bootstrap("--write-hosts", "rented.yaml", *RENTED).stderr


def test_no_file_is_overwritten_and_the_same_command_can_be_run_again(rental):
    fleet, node = rental.fleet, rental.add_node()
    own = (fleet.root / "hosts.yaml").read_text()
    assert "hosts.yaml exists already" in rental.bootstrap("--write-hosts", "hosts.yaml", expect=2).stderr
    assert (fleet.root / "hosts.yaml").read_text() == own and not node.was_contacted
    rental.bootstrap("--write-hosts", "rented.yaml")
    edited = (fleet.root / "rented.yaml").read_text().replace("slots: 1", "slots: 8")
    fleet.write("rented.yaml", edited)
    assert "Kept rented.yaml as it is" in rental.bootstrap("--write-hosts", "rented.yaml").stderr
    rental.teardown("--write-hosts", "rented.yaml")
    assert (fleet.root / "rented.yaml").read_text() == edited
