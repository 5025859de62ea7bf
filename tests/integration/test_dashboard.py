"""The dashboard's server: its guards, and what it says of real runs."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fabfile import Cluster, InputError
from fabfile.api.live import polling, sweep_view, views
from fabfile.sweep.handle import SweepHandle
from support.dashboard import Client
from support.sshd import free_port
from support.waiting import wait_until


@pytest.fixture
def serve(inside):
    served = []

    def start():
        served.append(Cluster().dashboard())
        return Client(served[-1].url)

    yield start
    for each in served:
        each.close()


def listening_addresses(port):
    lines = [line.split() for name in ("tcp", "tcp6") for line in _table(name)]
    return [line[1].split(":")[0] for line in lines if line[1].endswith(f":{port:04X}") and line[3] == "0A"]


def _table(name):
    path = Path("/proc/net", name)
    return path.read_text().splitlines() if path.exists() else []


def test_it_listens_on_loopback_off_the_main_thread_with_no_signal_handler(inside, capfd):
    inside.add_local("a")
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    with ThreadPoolExecutor() as threads, threads.submit(Cluster().dashboard).result() as served:
        assert Client(served.url).get("runs") == {"runs": [], "total": 0}
        assert listening_addresses(served.port) == ["0100007F"]
        assert handlers == [signal.getsignal(number) for number in signal.valid_signals()]
        with pytest.raises(InputError, match=f"port {served.port} is taken"):
            Cluster().dashboard(port=served.port)
    assert listening_addresses(served.port) == []
    with Cluster().dashboard(port=served.port) as again:
        assert again.port == served.port and again.url != served.url
    assert capfd.readouterr() == ("", "")


def test_a_missing_extra_says_how_to_install_it(inside, monkeypatch):
    inside.add_local("a")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    with pytest.raises(InputError, match=r'pip install "\.\[dashboard\]"'):
        Cluster().dashboard()


def test_every_request_needs_the_token_our_host_and_our_origin(fleet, trace, serve):
    fleet.add_local("a", slots=1)
    run = Cluster().scatter(trace.sweep(1, trace.gate()), name="r")
    client = serve()
    token, stop, body = client.prefix.strip("/"), f"{client.prefix}api/stop", json.dumps({"run": "r"})
    for path in ("", "app.js", "vendor/preact.umd.js", "api/runs", "api/run?run=r"):
        good = client.send(client.prefix + path)
        assert good.status == 200
        assert good.headers["Referrer-Policy"] == "no-referrer" and "Set-Cookie" not in good.headers
        policy = good.headers["Content-Security-Policy"]
        assert "default-src 'none'" in policy and "unsafe" not in policy
        for prefix in ("/", "//", f"/{token[:-1]}/", f"/{token}x/", f"/{token.swapcase()}/", "/%ff/"):
            refused = client.send(prefix + path)
            assert (refused.status, token.encode() in refused.body) == (403, False)
        for host in ("elsewhere.example", f"localhost.example:{client.port}", "127.0.0.1.example", ""):
            assert client.send(client.prefix + path, Host=host).status == 403
        for origin in ("http://elsewhere.example", "null", f"http://127.0.0.1:{client.port + 1}"):
            assert client.send(client.prefix + path, Origin=origin).status == 403
            assert client.send(stop, "POST", body, Origin=origin).status == 403
    assert client.send(client.prefix, Host="localhost:9").status == 200  # through a tunnel
    assert client.send("/api/stop", "POST", body, Origin=client.origin).status == 403
    assert client.send(stop, "POST", body).status == 403
    assert client.send(stop + "?run=r").status in (404, 405)
    for bad in (
        "",
        "[]",
        "{}",
        '{"run": "r", "cell": ""}',
        '{"run": "r", "cell": null}',
        '{"run": "r", "x": "y"}',
    ):
        assert client.send(stop, "POST", bad, Origin=client.origin).status == 400
    assert run.status().state == "running"
    assert client.post("stop", run="r").status == 200
    assert run.status().state == "stopped"


def test_no_path_or_link_leaves_the_runs_folder(fleet, serve):
    fleet.add_local("a")
    secret = fleet.write("private/secret.png", "SECRET")
    command = 'cd "{out}"; mkdir sub; echo mine > sub/page.html; echo "<svg/>" > a.svg; echo said'
    run = Cluster().scatter(
        {"command": command, "cells": [{"i": 0}, {"i": 1}], "name": "c{i}"}, name="r", wait=True
    )
    cell, client = run.folder / "cells/c0", serve()
    (cell / "link.png").symlink_to(secret)
    (cell / "folder").symlink_to(secret.parent)
    os.mkfifo(cell / "pipe.png")
    (cell / "fabfleet.log").unlink()
    (cell / "fabfleet.log").symlink_to(secret)
    (run.folder / "cells/c1").rename(run.folder / "moved")
    (run.folder / "cells/c1").symlink_to(secret.parent)
    inside_cell = (
        "link.png",
        "folder/secret.png",
        "pipe.png",
        "sub",
        "../../../../private/secret.png",
        "a\0",
    )
    for path in (
        *(f"cells/c0/{each}" for each in inside_cell),
        "cells/c1/secret.png",
        secret,
        "state/run.json",
    ):
        assert client.ask("file", run="r", path=path).status == 400, path
    for name in ("..", "../results/r", run.folder, "r\0", "x" * 5000):
        assert client.ask("file", run=name, path="cells/c0/a.svg").status == 400
    assert client.send(f"{client.prefix}../guards.py").status == 404
    shown = client.get("cell", run="r", cell="c0")
    assert (shown["log"], [file["name"] for file in shown["files"]]) == ("", ["a.svg", "sub/page.html"])
    assert client.get("cell", run="r", cell="c1")["files"] == []
    for name, kind in (("sub/page.html", "application/octet-stream"), ("a.svg", "image/svg+xml")):
        response = client.ask("file", run="r", path=f"cells/c0/{name}")
        assert (response.body, response.headers["Content-Type"]) == ((cell / name).read_bytes(), kind)
        assert response.headers["Content-Disposition"].startswith("attachment")
        assert response.headers["Content-Security-Policy"].startswith("sandbox;")


def test_a_detached_run_is_collected_and_logins_last_only_while_a_page_asks(fleet, trace, serve, monkeypatch):
    fleet.add_node("a", slots=2)
    fleet.run("scatter", "--detach", "--run", "r", "--configs", trace.sweep(3, trace.gate("gate$i")))
    client = serve()

    def agents():
        return {
            pid
            for pid, line in fleet.processes().items()
            if ".agent.server import serve" in line and not line.startswith("ssh")
        }

    wait_until(lambda: not agents())
    node = client.until(
        lambda fleet: len(fleet["nodes"][0]["work"]) == 2 and fleet["nodes"][0]["facts"], "fleet"
    )
    assert [(each["run"], each["name"]) for each in node["nodes"][0]["work"]] == [("r", "c0"), ("r", "c1")]
    kept = agents()
    assert kept
    for number in range(3):
        trace.open(f"gate{number}")
    status = client.until(lambda run: run["is_over"], "run", run="r")
    assert (status["state"], status["ok"]) == ("finished", 3)
    trace.assert_complete(3, "r")
    client.until(lambda fleet: fleet["nodes"][0]["facts"]["busy"] == 0, "fleet")
    assert kept <= agents()
    monkeypatch.setattr(polling, "FORGET_SECONDS", 0)
    wait_until(lambda: not agents())


def test_a_stopped_cell_keeps_its_attempt_and_a_resumed_run_is_running(fleet, trace, serve, monkeypatch):
    fleet.add_local("a")
    fleet.run(
        "scatter", "--detach", "--run", "r", "--configs", trace.sweep(1, f"echo so far; {trace.gate()}")
    )
    wait_until(lambda: fleet.run("logs").stdout)
    fleet.run("stop")
    client = serve()
    shown = client.get("cell", run="r", cell="c0")
    assert (shown["state"], shown["node"], shown["log"]) == ("stopped", "a", "so far\n")
    assert [bar[3:] for bar in client.get("timeline", run="r")["bars"]] == [["stopped", "c0", 1]]

    # From the moment of a resume the run is running, although no node has said so yet.
    monkeypatch.setattr(sweep_view.SweepView, "_running_on", lambda *_: [])
    monkeypatch.setattr(views, "_QUIET_SECONDS", 10**6)
    assert client.post("resume", run="r").status == 200
    resumed = client.until(lambda run: not run["is_asking"], "run", run="r")
    assert (resumed["state"], resumed["can_resume"]) == ("running", False)
    assert client.get("cell", run="r", cell="c0", attempt="1")["log"] == "so far\n"
    assert client.post("stop", run="r").status == 200


def test_a_cell_dropped_while_its_node_is_down_keeps_the_run_open_until_it_has_ended(fleet, trace, serve):
    server = fleet.add_node("a", slots=1)
    Cluster().scatter(trace.sweep(1, trace.noting_pid(trace.gate())), name="r", detach=True)
    assert trace.alive(1)
    server.stop()
    client = serve()
    (warning,) = json.loads(client.post("stop", run="r", cell="c0").body)["warnings"]
    assert warning.startswith("a does not answer")
    assert not client.until(lambda run: run["dropped"], "run", run="r")["is_over"]
    server.start()
    assert json.loads(client.post("stop", run="r", cell="c0").body)["warnings"] == []
    wait_until(lambda: not trace.alive(1))
    assert client.until(lambda run: run["is_over"], "run", run="r")["unreached"] == []


def test_a_half_redone_group_is_counted_and_plotted_as_results_has_it(fleet, serve):
    fleet.add_local("a")
    fleet.write("s.yaml", {"command": "cat answer", "grid": {"n": [1], "seed": [0, 1, 2]}, "name": "c{seed}"})
    fleet.write("answer", '{"y": 1}')
    run = Cluster().scatter("s.yaml", name="r", wait=True)
    fleet.write("answer", '{"y": 7}')
    run.resume(cell="c1", wait=True)
    client = serve()
    client.until(lambda found: found["runs"][0]["stale"] == 2, "runs")
    stale = client.get("cells", run="r", state="stale")["rows"]
    assert [(row["name"], "answer" in row["stale"]) for row in stale] == [("c0", True), ("c2", True)]
    assert client.get("cell", run="r", cell="c1")["result"] == {"y": 7}
    plot = client.get("plot", run="r", x="params.n", y="result.y")
    assert plot["series"][0]["means"] == [[1, 7]] and "2 stale rows" in plot["notes"][0]
    saved = client.ask("download", run="r", x="params.n", y="result.y", file="table.csv").body
    assert saved.splitlines()[1].startswith(b"1,7")


def test_a_study_may_use_the_names_of_our_own_fields(fleet, serve):
    fleet.add_local("a")
    command = """echo '{"status": "optimal", "stale": 0, "y": {run}}'"""
    fleet.write("s.yaml", {"command": command, "grid": {"run": [1, 2], "name": ["x"]}, "name": "c{run}"})
    for name in ("r", "other"):
        Cluster().scatter("s.yaml", name=name, wait=True)
    client, view = serve(), {"run": "r", "others": "other", "x": "params.run", "y": "result.y"}
    series = client.get("plot", **view)["series"]
    assert [(each["run"], each["means"]) for each in series] == [
        (run, [[1, 1], [2, 2]]) for run in ("r", "other")
    ]
    header = client.ask("download", **view, file="table.csv").body.splitlines()[0]
    assert {b"mean_r", b"mean_other"} <= set(header.split(b","))
    saved = client.ask("download", run="r", state="ok", find="c2", file="rows.csv").body
    assert [line[:2] for line in saved.splitlines()[1:]] == [b"c2"]
    found = Cluster().results(["r", "other"], by="row.run", where="not row.stale", field="y")
    assert [(row["run"], row["mean"]) for row in found.rows] == [("r", 1.5), ("other", 1.5)]


def test_stopped_workers_are_counted(fleet, trace, serve):
    fleet.add_local("a", slots=2)
    fleet.run("launch-workers", "--cmd", trace.gate(), "--count", 2, "--run", "w")
    client = serve()
    assert client.post("stop", run="w").status == 200
    for line in (client.get("run", run="w"), *client.get("runs")["runs"]):
        assert (line["total"], line["stopped"], line["failed"]) == (2, 2, 0)


def test_benchmarks_and_workers_have_tables_and_logs(fleet, trace, serve):
    fleet.add_local("a", slots=4)
    client = serve()
    fleet.run("launch-workers", "--cmd", f"echo I work; {trace.gate()}", "--count", 2, "--run", "w")
    rows = client.get("cells", run="w")["rows"]
    assert [(row["name"], row["state"], row["node"]) for row in rows] == [
        (f"worker-{n}", "running", "a") for n in (0, 1)
    ]
    client.until(lambda cell: cell["log"] == "I work\n", "cell", run="w", cell="worker-1")
    trace.open()
    assert client.until(lambda run: run["is_over"], "run", run="w")["ok"] == 2
    assert Cluster().open_run("w").status(ask_nodes=False).state == "finished"

    code = "import json, socket, sys; k, port = map(int, sys.argv[1:]); s = socket.create_server(('127.0.0.1', port))"
    fleet.write("coordinator.py", code + "; s.accept(); print(json.dumps(dict(k=k)))")
    fleet.write(
        "worker.py",
        "import socket, sys; socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1].split(':')[1])))",
    )
    commands = {
        "coordinator_command": "{python} coordinator.py {K} {port}",
        "worker_command": "{python} worker.py {connect}",
    }
    fleet.configure(bench={"config": "bench.yaml", "port": free_port("127.0.0.1"), **commands})
    fleet.write("bench.yaml", {"designs": [{"K": 1, "repeats": 1}, {"K": 2, "repeats": 1}]})
    fleet.run("bench", "--run", "b")
    rows = client.get("cells", run="b", sort="result.k", down="1")["rows"]
    assert [(row["name"], row["result.k"]) for row in rows] == [
        ("design1-repeat0", 2),
        ("design0-repeat0", 1),
    ]
    assert client.get("plot", run="b", x="params.K", y="result.k")["series"][0]["means"] == [[1, 1], [2, 2]]
    assert '{"k": 2}' in client.get("cell", run="b", cell="design1-repeat0")["log"]
    listed = [(run["run"], run["kind"], run["state"]) for run in client.get("runs")["runs"]]
    assert listed == [("b", "bench", "finished"), ("w", "workers", "finished")]


def test_a_cell_that_comes_and_goes_unseen_is_soon_collected(fleet, trace, serve, monkeypatch):
    monkeypatch.setattr(sweep_view.SweepView, "_running_on", lambda *_: [])
    monkeypatch.setattr(sweep_view, "_RECOLLECT_SECONDS", 10**6)
    collections, collect = [], SweepHandle.collect
    monkeypatch.setattr(SweepHandle, "collect", lambda *a, **k: collections.append(collect(*a, **k)) or {})
    fleet.add_local("a", slots=1)
    fleet.run("scatter", "--detach", "--run", "r", "--configs", trace.sweep(1, trace.gate()))
    client = serve()
    client.until(lambda _: collections, "run", run="r")
    trace.open()
    assert client.until(lambda run: run["state"] == "finished", "run", run="r")["ok"] == 1
