"""`bisect` over SSH, and its flags."""

import pytest

from support.fleet import BIN, REPOSITORY


def add_local(fleet, count):
    fleet.add_local(f"n[1-{count}]", workdir=str(fleet.root))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nodelist", "n[1-"], "is not a node name or a range"),
        (["--nodelist", "n[4-1]", "-p", "main"], "is not a valid range"),
        (["--nodelist", "n[1-999999999]", "-p", "main"], "limit of 4,096 nodes"),
        (["--nodelist", "m1"], "has no node 'm1'"),
        (["--nodelist", "n1", "--nodes", "n2"], "not both"),
        (["--runner", "absent"], "absent was not found"),
        (["--runner", "hosts.yaml"], "is not executable"),
        (["--runner", "hosts.yaml", "--cmd", "true"], "not both"),
        (["--preset", "primus"], "needs VENV_ACTIVATE"),
        (["--preset", "primus", "--preflight-env", "VENV_ACTIVATE=x"], "runner/primus-cli was not found"),
        (["--engine", "ssh", "-p", "main"], "--partition is for Slurm"),
        (["--preflight-env", "NOVALUE"], "expected NAME=VALUE"),
        (["--max-concurrent-trials", "0"], "a whole number from 1"),
        (["--slurm-time", "soon"], "--slurm-time: expected a time"),
        (["--cmd", "echo {rank}"], "unknown placeholder {rank}"),
        (["--output-dir", "hosts.yaml/out"], "is not a folder"),
    ],
)
def test_bad_input_is_refused_and_earlier_results_stay(fleet, words, message):
    add_local(fleet, 2)
    summary = fleet.write("bisect-out/summary.txt", "earlier")
    done = fleet.run("bisect", *words, expect=2)
    assert message in done.stderr and len(done.stderr.splitlines()) == 1
    assert list(summary.parent.iterdir()) == [summary] and summary.read_text() == "earlier"


def test_a_node_list_without_hosts_yaml_points_to_slurm(fleet):
    assert "add --engine slurm" in fleet.run("bisect", "--nodelist", "n[1-2]", expect=2).stderr


def test_a_second_search_moves_the_first_aside_and_syncs_neither(fleet):
    fleet.add_nodes(a=1)
    notes = fleet.write("bisect-out/notes.txt", "mine")
    fleet.run("bisect", "--cmd", "exit 1", expect=1)
    fleet.run("bisect", "--cmd", "test ! -e bisect-out/summary.txt")
    (earlier,) = notes.parent.glob("earlier-*")
    assert "VERDICT: command" in (earlier / "summary.txt").read_text()
    assert "VERDICT: healthy" in (notes.parent / "summary.txt").read_text() and notes.read_text() == "mine"


def test_a_node_that_cannot_be_reached_is_a_suspect(lan):
    lan.add_nodes(a=1, b=1, c=1)[1].stop()
    done = lan.run("bisect", "--json", expect=1)
    assert (done.json["verdict"], done.json["suspect_nodes"]) == ("nodes", ["b"])
    assert "b: the connection was refused" in done.json["trials"][0]["reason"]


def test_with_no_node_to_reach_the_command_is_not_blamed(fleet):
    fleet.add_node("a").stop()
    done = fleet.run("bisect", "--cmd", "true", expect=1)
    assert "a: the connection was refused" in done.stderr and "VERDICT" not in done.text


@pytest.mark.parametrize(
    ("command", "explanation", "suspects"),
    [
        ("[ {node} != n3 -o $WORLD_SIZE = 1 ]", "VERDICT: nodes\nn3 fails with any good partner.", "n3"),
        ("[ $WORLD_SIZE -lt 3 ]", "VERDICT: scale\nAny 3 nodes fail", "(none)"),
        ("! mkdir once", "VERDICT: flaky\nn[1-4] both passed and failed.", "(none)"),
    ],
)
def test_the_summary_explains_faults_that_halving_alone_misses(fleet, command, explanation, suspects):
    add_local(fleet, 4)
    done = fleet.run("bisect", "--cmd", command, "--output-dir", "out/put", expect=1)
    assert explanation in done.stdout and done.stdout.endswith(f"SUSPECT_NODES: {suspects}\n")
    assert done.stdout == (fleet.root / "out/put/summary.txt").read_text()


def test_repeats_catch_a_failure_that_the_first_trial_misses(fleet):
    add_local(fleet, 1)
    done = fleet.run("bisect", "--json", "--cmd", "mkdir once", "--repeats", "3", expect=1)
    assert done.json["verdict"] == "flaky"


def test_fab_searches_its_hosts_once(lan):
    lan.add_nodes(a=1, b=1, c=1)
    done = lan.run("-H", "a,c", "bisect", "--json", program=[BIN / "fab", "-r", REPOSITORY])
    assert [trial["nodes"] for trial in done.json["trials"]] == [["a", "c"]]


def test_the_network_check_notices_a_link_that_drops_only_full_packets(lan):
    lan.add_nodes(a=1, b=1)
    lan.network.hosts["b"].sh(
        "nft add table ip t; nft add chain ip t in '{ type filter hook input priority 0; }';"
        f"nft add rule ip t in ip saddr {lan.network.addresses['a']} meta length gt 1000 drop"
    )
    done = lan.run("bisect", "--json", "--link-timeout", "1", expect=1)
    assert (
        done.json["verdict"] == "inconclusive" and "no data gets through" in done.json["trials"][0]["reason"]
    )
