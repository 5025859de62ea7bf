"""Hetu's cluster files, and the flags of `launch`."""

import codecs
import shutil
import sys

import pytest

from support.fleet import BIN, REPOSITORY

HETU = REPOSITORY.parent / "shared/data/hetu"
TWO_NODES = """nodes:
  - host: node1
    workers: 1
  - host: node2
    servers: 1
    workers: 2
    chief: yes
"""


def plan(fleet, *flags):
    return [
        tuple(each.values()) for each in fleet.run("launch", "--plan", "--json", *flags).json["processes"]
    ]


@pytest.mark.parametrize(
    "saved",
    [TWO_NODES, codecs.BOM_UTF16_LE + TWO_NODES.replace("\n", "\r\n").encode("utf-16-le")],
    ids=["plain", "windows"],
)
def test_the_chiefs_ranks_come_first_in_the_plan(fleet, saved):
    assert plan(fleet, "-c", fleet.write("c.yml", saved)) == [
        ("node2", "scheduler", 0),
        ("node2", "server", 0),
        ("node2", "worker", 0),
        ("node2", "worker", 1),
        ("node1", "worker", 2),
    ]


THREE_NODES = TWO_NODES.replace("    servers: 1\n", "") + "  - {host: store, servers: 1}\n"


def test_exclude_takes_nodes_out_of_a_cluster_file_whether_or_not_hosts_yaml_lists_them(fleet):
    fleet.add_local("spare")
    assert plan(fleet, "-c", fleet.write("c.yml", THREE_NODES), "--exclude", "node1,spare") == [
        ("node2", "scheduler", 0),
        ("store", "server", 0),
        ("node2", "worker", 0),
        ("node2", "worker", 1),
    ]


@pytest.mark.parametrize(
    ("text", "excluded", "message"),
    [
        (THREE_NODES, "node2", "node2 is the chief. Make another node the chief in c.yml."),
        (THREE_NODES, "store", "leaves none of the servers in c.yml"),
        (TWO_NODES.replace("workers: 2", "workers: 0"), "node1", "leaves none of the workers in c.yml"),
        (THREE_NODES, "stor", "there is no node 'stor'. Did you mean 'store'?"),
    ],
)
def test_exclude_must_leave_a_cluster_file_its_roles(fleet, text, excluded, message):
    fleet.write("c.yml", text)
    assert message in fleet.run("launch", "-c", "c.yml", "--plan", "--exclude", excluded, expect=2).stderr


def test_without_a_file_each_slot_gets_a_worker_and_a_plan_contacts_no_node(fleet):
    servers = fleet.add_nodes(a=2, b=1)
    assert plan(fleet) == [("a", "worker", 0), ("a", "worker", 1), ("b", "worker", 2)]
    assert not any("Accepted" in (server.folder / "sshd.log").read_text() for server in servers)


@pytest.mark.skipif(not HETU.exists(), reason="Hetu's samples are not part of the repository")
def test_hetus_own_samples_run_unchanged_and_a_foreign_one_is_refused(fleet):
    fleet.add_nodes(node1=1, node2=1)
    for name, lines in {"local_ps": 6, "remote_allreduce": 6, "remote_ps": 9}.items():
        done = fleet.run("launch", "-c", HETU / f"{name}.yml", "--", "echo", "running")
        assert done.stdout.count("] running\n") == lines
    done = fleet.run("launch", "-c", HETU / "plx_local_spec.yml", "--cmd", "true", expect=2)
    assert "plx_local_spec.yml:2: nodes.address: unknown key 'address'" in done.stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TWO_NODES.replace("yes", "no"), "c.yml:1: nodes: no node is the chief"),
        (
            TWO_NODES + "  - {host: n3, chief: true}\n",
            "c.yml:8: nodes.chief: node2 and n3 are both the chief",
        ),
        (TWO_NODES.replace("servers", "server"), "c.yml:5: nodes.server: unknown key 'server'. Did you mean"),
        (TWO_NODES.replace("node1", "node2"), "c.yml:4: nodes.host: 'node2' is listed twice"),
        (TWO_NODES.replace("workers: 1", "workers: -1"), "c.yml:3: nodes.workers: expected a whole number"),
        (
            TWO_NODES.replace("node1", "-oProxyCommand=x"),
            "c.yml:2: nodes.host: '-oProxyCommand=x' is not a host",
        ),
        ("nodes:\n  - {host: a, chief: true, servers: 1}\n", "no node has any workers"),
        ("", "the key 'nodes' is missing"),
        (None, "c.yml: cannot read it: No such file"),
    ],
)
def test_a_bad_cluster_file_gets_one_clear_message(fleet, text, message):
    if text is not None:
        fleet.write("c.yml", text)
    done = fleet.run("launch", "-c", "c.yml", "--plan", expect=2)
    assert message in done.stderr
    assert done.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--preset", "heto"], "Did you mean 'hetu'?"),
        (["--env", "X-Y=1"], "--env: expected NAME=VALUE"),
        (["-i", "no-key"], "--identity: there is no file"),
    ],
)
def test_bad_flags_are_refused(fleet, flags, message):
    fleet.add_local("a")
    assert message in fleet.run("launch", "--cmd", "true", *flags, expect=2).stderr


def test_without_hosts_yaml_inv_runs_here_with_the_callers_environment_and_words_as_typed(fleet):
    fleet.write("tasks.py", f"import sys; sys.path.insert(0, {str(REPOSITORY)!r})\nfrom fabfile import ns\n")
    fleet.write("c.yml", "nodes: [{host: localhost, workers: 1, chief: true}]")
    show = "import os, sys; print(os.getcwd(), os.environ['MINE'], sys.argv[1:])"
    words = ["a  b", "{rank}", "$(id)", "it's", "--json", "--", "-c", ""]
    command = ["launch", "-c", "c.yml", "--", sys.executable, "-c", show, *words]
    done = fleet.run(*command, program=[BIN / "inv"], env={"MINE": "inherited"})
    assert done.stdout.endswith(f"[localhost worker 0] {fleet.root} inherited {words}\n")
    assert {path.name for path in fleet.root.iterdir()} <= {"tasks.py", "c.yml", "__pycache__"}


@pytest.mark.parametrize("flag", ["-i", "--identify"])
def test_a_host_is_an_ssh_destination_reached_with_the_given_key(fleet, flag):
    fleet.add_node("elsewhere", listed=False)
    key = shutil.move(fleet.key, fleet.folder / "other key")
    fleet.configure()
    fleet.write("c.yml", "nodes: [{host: elsewhere, workers: 1, chief: true}]")
    command = ["launch", "-c", "c.yml", "--cmd", "echo in"]
    assert "the login was refused" in fleet.run(*command, expect=1).stderr
    assert "[elsewhere worker 0] in" in fleet.run(*command, flag, key).stdout
