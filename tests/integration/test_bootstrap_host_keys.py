"""Unknown and changed host keys."""

import os
import subprocess
import sys

import pytest

from support.fleet import FABFLEET
from support.rental import column, rental_fixture  # noqa: F401

QUESTION = "Trust and remember them? [y/N]"


def fingerprint(node):
    listing = subprocess.check_output(["ssh-keygen", "-lf", node.server.folder / "host_key.pub"], text=True)
    return listing.split()[1]


def prefer(fleet, *options):
    fleet.ssh_config.write_text("".join(f"{option}\n" for option in options) + fleet.ssh_config.read_text())


def change_key(node, kind="ed25519"):
    node.server.stop()
    (node.server.folder / "host_key").unlink()
    subprocess.run(
        ["ssh-keygen", "-q", "-t", kind, "-N", "", "-f", node.server.folder / "host_key"], check=True
    )
    node.server.start()


def was_logged_into(node):
    return "Accepted publickey" in (node.server.folder / "sshd.log").read_text()


@pytest.mark.parametrize("answer", ["yes", ""])
def test_a_terminal_is_shown_all_new_fingerprints_and_asked_once(rental, answer):
    fleet, nodes = rental.fleet, rental.add_nodes(2)
    fleet.known_hosts.write_text("")
    # pty.spawn gives the program a terminal, and copies between it and our own files.
    on_terminal = [sys.executable, "-c", "import pty, sys; sys.exit(pty.spawn(sys.argv[1:]) >> 8)"]
    typed, keyboard = os.pipe()
    running = fleet.start("bootstrap", *rental.words(), program=[*on_terminal, *FABFLEET], stdin=typed)
    running.wait_for_text(QUESTION)
    assert all(fingerprint(node) in running.text for node in nodes)
    assert not any(map(was_logged_into, nodes))
    os.write(keyboard, f"{answer}\n".encode())
    done = running.finish(0 if answer else 1)
    os.close(keyboard), os.close(typed)
    assert done.text.count(QUESTION) == 1
    assert [was_logged_into(node) for node in nodes] == [bool(answer)] * 2
    assert len(fleet.known_hosts.read_text().splitlines()) == (2 if answer else 0)


def test_without_a_terminal_new_keys_need_the_flag_and_are_then_remembered(rental):
    fleet, node = rental.fleet, rental.add_node()
    prefer(fleet, "StrictHostKeyChecking no", "HashKnownHosts yes")
    fleet.known_hosts.write_text("# mine, with no line end")
    done = rental.bootstrap(expect=1)
    assert fingerprint(node) in done.stderr and "--accept-new-keys" in done.stderr
    assert not was_logged_into(node)
    assert fingerprint(node) in rental.bootstrap("--accept-new-keys").stderr
    assert fleet.known_hosts.read_text().startswith("# mine, with no line end\n|1|")
    assert "SHA256:" not in rental.teardown().stderr


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_a_changed_key_is_refused_whatever_the_flags_and_the_users_config_say(rental, kind):
    good, changed = rental.add_nodes(2)
    prefer(rental.fleet, "StrictHostKeyChecking no", "LogLevel QUIET")
    known = rental.fleet.known_hosts.read_text()
    change_key(changed, kind)
    done = rental.bootstrap("--accept-new-keys", expect=1)
    assert f"node1: its host key has changed to {fingerprint(changed)}" in done.stderr
    assert f"line 2 of {rental.fleet.known_hosts}" in done.stderr
    assert not good.folder.exists()
    assert column(rental.teardown("--accept-new-keys", expect=1), "stopped") == [True, False]
    assert not was_logged_into(changed) and rental.fleet.known_hosts.read_text() == known


def test_a_revoked_key_is_not_taken_for_a_new_one(rental):
    node = rental.add_node()
    rental.fleet.known_hosts.write_text(f"@revoked * {node.server.host_key}\n")
    assert "revoked" in rental.bootstrap("--accept-new-keys", expect=1).stderr
    assert not was_logged_into(node)


def test_a_change_is_noticed_even_if_the_users_config_forgets_every_key(rental):
    node = rental.add_node()
    prefer(rental.fleet, "UserKnownHostsFile /dev/null")
    rental.teardown("--accept-new-keys")
    change_key(node)
    assert "has changed" in rental.teardown("--accept-new-keys", expect=1).stderr


def test_keys_are_fetched_through_a_jump_host_and_kept_in_the_first_of_several_files(rental):
    fleet, node = rental.fleet, rental.add_node()
    fleet.known_hosts.write_text("")
    jump = fleet.add_node("jump", listed=False)
    first = fleet.home / "not there yet" / "known hosts"
    prefer(fleet, f'UserKnownHostsFile "{first}" "{fleet.known_hosts}"')
    with fleet.ssh_config.open("a") as file:
        file.write(f"Host {node.server.address}\n  ProxyJump jump\n")
    rental.teardown("--accept-new-keys")
    assert node.server.host_key.split()[1] in first.read_text()
    assert "Accepted publickey" in (jump.folder / "sshd.log").read_text()
