"""doctor, bisect, bootstrap and teardown as methods of `Cluster`, called from other threads than the main one."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabfile import Cluster
from fabfile.errors import InputError
from support.rental import API_KEY, JOB, MANIFEST_PATH, RUNTIME_PATH, TOKEN, rental_fixture  # noqa: F401
from support.waiting import wait_until


@pytest.fixture
def threads(fleet, monkeypatch, capfd):
    """Also checks that the calls print nothing, and leave this process as it was."""
    for name in ("HOME", "FABFLEET_TMP"):
        monkeypatch.setenv(name, fleet.env[name])
    monkeypatch.setenv("FABFLEET_API_KEY", API_KEY)
    before = os.getcwd(), signal.getsignal(signal.SIGTERM)
    with ThreadPoolExecutor(2) as pool:
        yield pool
    assert before == (os.getcwd(), signal.getsignal(signal.SIGTERM)) and capfd.readouterr() == ("", "")


def test_doctor_and_bisect_return_what_they_found(fleet, threads):
    fleet.add_nodes(a=1, b=1)
    hosts, messages = fleet.root / "hosts.yaml", []
    cluster = Cluster(hosts, on_message=messages.append)
    checking = threads.submit(cluster.doctor, no_network=True)
    searching = threads.submit(
        cluster.bisect, "[ {node} != $BAD ]", preflight_env={"BAD": "b"}, output_dir=fleet.root / "out"
    )
    report, summary = checking.result(), searching.result()
    assert report.ok and list(report.checks) == ["a", "b"] and report.checks["a"][0].status == "ok"
    assert (summary.finding.verdict, summary.finding.suspects) == ("nodes", ("b",))
    assert summary.trials[0].status == "fail" and any("FAIL" in message for message in messages)
    assert list(threads.submit(Cluster(hosts, exclude=summary.finding.suspects).doctor).result().checks) == [
        "a"
    ]
    with pytest.raises(InputError, match="--repeats"):
        threads.submit(cluster.bisect, repeats=0).result()


def test_a_second_call_finds_the_api_key_while_a_bootstrap_is_under_way(rental, threads):
    node = rental.add_node()
    fetching, go_on = threading.Event(), threading.Event()
    archive = rental.provider.routes[RUNTIME_PATH]

    def held_back(_):
        fetching.set()
        go_on.wait(60)
        return archive

    rental.provider.routes[RUNTIME_PATH] = held_back
    cluster = Cluster(rental.fleet.root / "hosts.yaml")
    job = {"job": JOB, "identity": rental.fleet.key, "api": rental.provider.url, "runtime": "none"}
    first = threads.submit(cluster.bootstrap, **job)
    assert fetching.wait(60)
    second = threads.submit(cluster.bootstrap, **job)
    wait_until(
        lambda: second.done() or [seen.path for seen in rental.provider.requests].count(MANIFEST_PATH) == 2
    )
    go_on.set()
    members = [*first.result(), *second.result()]
    assert [member.state for member in members] == ["running"] * 2
    assert sum(member.launched for member in members) == 1 and TOKEN[-6:] not in repr(members)
    assert "FABFLEET_API_KEY" not in node.await_start()["env"]
    (member,) = threads.submit(cluster.teardown, **job).result()
    assert (member.index, member.state, member.was_running, member.runs) == (0, "stopped", True, [])
