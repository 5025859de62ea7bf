"""Where the API key, the private key and the job's token go, and where they do not."""

import os
import shlex
import subprocess

import pytest

from support.provider import Answer
from support.rental import API_KEY, BILLING, MANIFEST_PATH, TOKEN, column, rental_fixture, write_program  # noqa: F401
from support.waiting import need, wait_until

TOKEN_END = TOKEN[-6:]
"""Is spelt the same however the token is quoted."""


@pytest.mark.parametrize("runtime", ["none", "docker"])
def test_the_keys_stay_here_and_the_token_travels_on_stdin_alone(rental, tmp_path, runtime):
    rental.runtime = runtime
    node = rental.add_node()
    spy = tmp_path / "spy"
    record = f'cd {shlex.quote(str(spy))}; echo "$@" >> arguments; env >> environment'
    write_program(spy / "ssh", f'{record}; exec {need("ssh")} "$@" < <(tee -a stdin)', need("bash"))
    rental.bootstrap("--json", env={"PATH": f"{spy}:{os.environ['PATH']}", "EMT_API_KEY": API_KEY})
    node.await_start()

    seen = {name: (spy / name).read_text(errors="replace") for name in ("arguments", "environment", "stdin")}
    seen["command lines"] = "\n".join(rental.fleet.processes().values())
    seen["downloads"] = repr(rental.provider.requests[1:])
    assert "emt_runner.py" in seen["command lines"]
    assert [place for place, text in seen.items() if TOKEN_END in text] == ["stdin"]
    private_key = rental.fleet.key.read_text().splitlines()[4]
    assert not [place for place, text in seen.items() if API_KEY in text or private_key in text]
    # The node's home holds the engine's calls and the container's stored configuration too.
    assert not [secret for secret in (TOKEN_END, API_KEY, private_key) if node.files_holding(secret)]


def test_the_users_ssh_config_can_pass_on_neither_the_agent_nor_the_api_key(rental):
    fleet, node = rental.fleet, rental.add_node()
    with (node.server.folder / "sshd_config").open("a") as file:
        file.write("AcceptEnv *_API_KEY\n")
    node.server.stop()
    node.server.start()
    socket = fleet.tmp / "agent"
    generous = f"IdentityAgent {socket}\nForwardAgent yes\nSendEnv *_API_KEY\n"
    fleet.ssh_config.write_text(generous + fleet.ssh_config.read_text())
    with subprocess.Popen([need("ssh-agent"), "-D", "-a", socket], stdout=subprocess.DEVNULL) as agent:
        try:
            wait_until(socket.exists)
            by_hand = fleet.run("-F", fleet.ssh_config, node.server.name, "env", program=["ssh"]).stdout
            assert "SSH_AUTH_SOCK=" in by_hand and API_KEY in by_hand
            rental.bootstrap("--write-hosts", "rented.yaml")
            later = fleet.run("exec", "--inventory", "rented.yaml", "--cmd", "env").stdout
            assert "HOME=" in later and "SSH_AUTH_SOCK=" not in later and API_KEY not in later
        finally:
            agent.terminate()
    assert not {"SSH_AUTH_SOCK", "FABFLEET_API_KEY"} & set(node.await_start()["env"])


@pytest.mark.parametrize("ending", ["success", "failure", "interrupt", "kill"])
def test_the_token_rests_in_a_private_file_only_until_the_start_is_over(rental, ending):
    rental.runtime = "docker"
    node = rental.add_node()
    node.folder.mkdir(0o777, parents=True)
    (node.engine / "hold-run").touch()
    running = rental.fleet.start("bootstrap", *rental.words())
    wait_until(lambda: node.engine_calls("run"), "the start")
    (file,) = node.files_holding(TOKEN_END)
    assert [path.stat().st_mode & 0o777 for path in (file, file.parent, node.folder)] == [0o600, 0o700, 0o700]

    if ending in ("success", "failure"):
        if ending == "failure":
            (node.engine / "fail-run").write_text("no space left")
        (node.engine / "hold-run").unlink()
        running.finish(int(ending == "failure"))
    else:
        if ending == "kill":
            running.kill()
        else:
            running.interrupt()
            assert BILLING in running.finish(130).stderr and "fabfleet teardown --job" in running.text
        rental.fleet.assert_no_processes()
        (node.engine / "hold-run").unlink()
    assert not node.files_holding(TOKEN_END)
    if ending == "kill":
        assert column(rental.bootstrap(), "already_running") == [False]


def test_verbose_shows_the_steps_and_no_secret_even_when_the_entry_prints_its_token(rental):
    fleet, node = rental.fleet, rental.add_node()
    fleet.configure(bootstrap={"settle": 60})
    node.end_with("print(token); sys.exit(3)")
    started, stopped = rental.bootstrap("--verbose", expect=1), rental.teardown("--verbose")
    assert "StartJob" in started.stderr and "[hidden]" in started.stderr and "StopJob" in stopped.stderr
    rental.provider.routes[MANIFEST_PATH] = Answer(401, {"detail": f"{API_KEY} {TOKEN}", "token": TOKEN})
    refused = rental.bootstrap("--verbose", expect=1)
    assert "with the key in FABFLEET_API_KEY" in refused.stderr
    secrets = (TOKEN_END, API_KEY, fleet.key.read_text().splitlines()[4])
    assert not [secret for secret in secrets if secret in started.text + stopped.text + refused.text]
