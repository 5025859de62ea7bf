"""The tasks shell, forward and login."""

import http.server
import socket
import subprocess
import threading
import urllib.request

import pytest

from support import accounts
from support.sshd import free_port
from support.waiting import need, wait_until


@pytest.mark.parametrize("kind", ["ssh", "local"])
def test_shell_is_a_terminal_in_the_workdir(fleet, terminal, kind):
    env = {"WORD": "it's $x", "PATH": "~/tools:$PATH"}
    fleet.add_local("a", env=env) if kind == "local" else fleet.add_node("a", shell=need("tcsh"), env=env)
    fleet.add_local("b")
    assert "one node" in fleet.run("shell", expect=2).stderr
    fleet.run("sync", "--nodes", "a")
    terminal.type("clear; fabfleet shell --nodes a; echo status=$?")
    terminal.type('echo "[${PWD#$HOME} $WORD ${PATH%%:*}]" | sed "s|$HOME|~|"; stty size; sleep 600')
    assert "[/fabfleet/my project it's $x ~/tools]" in terminal.wait_for("40 120")
    wait_until(lambda: "sleep 600" in fleet.processes().values())
    terminal.press("C-c")
    wait_until(lambda: "sleep 600" not in fleet.processes().values())
    terminal.type("exit 7")
    terminal.wait_for("status=7")


class Hello(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"hello")


def listeners(port):
    lines = subprocess.check_output([need("ss"), "-Hltn", f"sport = :{port}"], text=True).splitlines()
    return [line.split()[3] for line in lines]


@pytest.mark.parametrize("ending", ["interrupt", "kill"])
def test_forward_listens_on_loopback_and_leaves_nothing_on_the_master(fleet, ending):
    fleet.add_node("a")
    with http.server.HTTPServer(("127.0.0.1", 0), Hello) as server:
        port = server.server_port
        assert (
            f"port {port} of this machine is taken" in fleet.run("forward", "--port", port, expect=2).stderr
        )
        running = fleet.start("forward", "--port", port, "--local-port", 0, "--json")
        running.wait_for_text("until Ctrl-C")
        here = int(running.text.split("127.0.0.1:")[1].split('"')[0])
        assert listeners(here) == [f"127.0.0.1:{here}"]
        threading.Thread(target=server.handle_request, daemon=True).start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        assert direct.open(f"http://127.0.0.1:{here}").read() == b"hello"
    with socket.create_connection(("127.0.0.1", here)):
        running.wait_for_text(f"a: nothing answers on its port {port}")
    getattr(running, ending)()
    running.finish(130 if ending == "interrupt" else None)
    assert listeners(here) == []
    assert [path for path in fleet.tmp.glob("fabfleet-*/*") if path.is_socket()], "the master is still open"


def test_forward_names_a_bad_port_and_a_dead_node(fleet):
    fleet.add_node("a").stop()
    assert "needs --port" in fleet.run("forward", expect=2).stderr
    assert "a: the connection was refused" in fleet.run("forward", "--port", free_port(), expect=1).stderr


@pytest.fixture
def guarded(fleet):
    """A node that wants a key and then a password, as a two-factor site does."""
    options = ["PasswordAuthentication yes", "AuthenticationMethods publickey,password"]
    return fleet.add_node("a", ordinary=True, sshd_options=options)


def log_count(server, text):
    return (server.folder / "sshd.log").read_text().count(text)


def test_login_prompts_once_and_outlasts_persist_and_its_terminal(fleet, guarded, terminal):
    fleet.configure(ssh={"persist": 0})
    assert "the task 'login --nodes a'" in fleet.run("exec", "--cmd", "true", expect=1).stderr
    assert "run login in a terminal" in fleet.run("login", expect=1).stderr
    terminal.type("fabfleet login --keep 2h")
    terminal.wait_for("password:")
    terminal.type(accounts.PASSWORD)
    terminal.wait_for("a: logged in")
    terminal.close()
    fleet.write("sweep.yaml", {"command": "echo {i}", "grid": {"i": [1, 2]}})
    assert "a login was open already" in fleet.run("scatter", "--configs", "sweep.yaml", "login").stdout
    assert [row["status"] for row in fleet.rows()] == ["ok", "ok"]
    assert (log_count(guarded, "Accepted password"), log_count(guarded, "Failed password")) == (1, 0)
    assert fleet.run("login", "--close").stdout == "a: logged out\n"
    fleet.run("exec", "--cmd", "true", expect=1)


def test_a_kept_login_ends_when_its_time_is_over_and_slurms_login_node_is_included(fleet):
    server = fleet.add_node("head", enabled=False)
    fleet.configure(slurm={"login": "head"}, ssh={"persist": 600})
    assert fleet.run("login", "--keep", "2s").stdout == "head: logged in\n"
    wait_until(lambda: log_count(server, "Disconnected from user"), timeout=30)


def test_a_master_that_the_user_has_open_is_used_and_left_open(fleet, guarded, terminal):
    (fleet.folder / "more").write_text(f"ControlPath {fleet.tmp}/users-%C\n")
    fleet.ssh_config.write_text(f'Include "{fleet.folder}/mor*"\n' + fleet.ssh_config.read_text())
    terminal.type(f"ssh -F '{fleet.ssh_config}' -M a 'echo $((40 + 2)) ready; cat'")
    terminal.wait_for("password:")
    terminal.type(accounts.PASSWORD)
    terminal.wait_for("42 ready")
    assert "researcher" in fleet.run("sync", "login", "--close", "exec", "--cmd", "id -un").stdout
    assert log_count(guarded, "Accepted password") == 1 and log_count(guarded, "authenticating user") == 0


def test_without_a_control_path_in_the_config_a_command_costs_one_ssh(fleet):
    fleet.add_node("a")
    calls = fleet.folder / "calls"
    counter = fleet.write("bin/ssh", f'#!/bin/sh\necho >> "{calls}"; exec {need("ssh")} "$@"\n')
    counter.chmod(0o755)
    fleet.run("exec", "--cmd", "true", env={"PATH": f"{counter.parent}:{fleet.env['PATH']}"})
    assert calls.read_text() == "\n"
