"""Links between nodes, on loopback."""

import contextlib
import queue
import socket
import ssl

import pytest

from fabfile.agent.peers.dialer import Dialer, LinkError
from fabfile.agent.peers.listener import GREETING, Listener
from fabfile.errors import InputError
from fabfile.inventory.inventory import Inventory
from fabfile.inventory.starter import write_starter_files
from fabfile.transport.peer_links import make_certificate
from support.fleet import REPOSITORY


def settings_of_a_run(address="127.0.0.1"):
    return {"certificate": make_certificate(), "addresses": [address], "timeout": 60}


@pytest.fixture
def listening(fleet, monkeypatch):
    monkeypatch.setenv("FABFLEET_TMP", str(fleet.tmp))
    settings, accepted = settings_of_a_run(), queue.SimpleQueue()
    with contextlib.closing(Listener("a", settings, accepted.put)) as listener:
        yield settings, listener.endpoint["ports"][0], accepted


def assert_turned_away(caller):
    caller.settimeout(30)
    with contextlib.suppress(ssl.SSLError, ConnectionError):
        while data := caller.recv(4096):
            assert GREETING not in data


def test_only_the_runs_certificate_opens_a_link_and_strangers_hold_nothing_up(listening):
    settings, port, accepted = listening
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(socket.create_connection(port)) for _ in range(150)]
        silent[-1].sendall(b"\x16\x03\x01\x40")  # the start of a handshake
        for garbage in (b"GET / HTTP/1.1\r\n\r\n", b'{"kind":"end"}\n', bytes(range(256)) * 40):
            with socket.create_connection(port) as stranger:
                stranger.sendall(garbage)
                assert_turned_away(stranger)
        anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
        with contextlib.suppress(ssl.SSLError, ConnectionError):
            assert_turned_away(stack.enter_context(anonymous.wrap_socket(socket.create_connection(port))))
        with pytest.raises(LinkError, match="CERTIFICATE_VERIFY_FAILED"):
            Dialer(settings_of_a_run()).dial(("lan", *port))
        assert_turned_away(silent[0])

        with Dialer(settings).dial(("lan", *port)) as link, accepted.get(timeout=60) as far_end:
            link.sendall(b"hello")
            assert far_end.recv(5) == b"hello" and link.version() in ("TLSv1.2", "TLSv1.3")
        assert accepted.empty()


def test_a_caller_with_another_runs_certificate_is_turned_away(listening):
    _, port, accepted = listening
    dialer = Dialer(settings_of_a_run())
    dialer._context.verify_mode = ssl.CERT_NONE
    with pytest.raises(LinkError):
        dialer.dial(("lan", *port))
    assert accepted.empty()


def test_a_lan_ip_that_is_not_the_nodes_own_opens_no_port(fleet, monkeypatch):
    monkeypatch.setenv("FABFLEET_TMP", str(fleet.tmp))
    with contextlib.closing(Listener("a", settings_of_a_run("192.0.2.7"), print)) as listener:
        assert not listener.endpoint["ports"]
        assert listener.endpoint["lan_trouble"].startswith("it cannot open a port on 192.0.2.7: ")


@pytest.mark.parametrize(
    ("text", "ways"),
    [
        *[("", ()), ("peers:", ()), ("peers: no", ()), ("peers: false", ()), ("peers: 'Off'", ())],
        *[("peers: yes", ("lan", "ssh")), ("Peers: True", ("lan", "ssh"))],
        *[("peers: LAN", ("lan",)), ("peers: ssh", ("ssh",))],
    ],
)
def test_the_key_says_how_nodes_may_reach_each_other(tmp_path, text, ways):
    (tmp_path / "hosts.yaml").write_text(f"{text}\nnodes: {{a: 1}}\n")
    assert Inventory(tmp_path / "hosts.yaml").peers == ways


@pytest.mark.parametrize("value", ["tls", "[lan, ssh]", "{lan: yes}"])
def test_any_other_value_is_an_error_that_lists_the_right_ones(tmp_path, value):
    (tmp_path / "hosts.yaml").write_text(f"peers: {value}\n")
    with pytest.raises(InputError, match=r"hosts.yaml:1: peers: expected yes, no, lan or ssh"):
        Inventory(tmp_path / "hosts.yaml")


def test_init_and_the_repositorys_own_file_allow_both_ways(tmp_path):
    write_starter_files(tmp_path, None, print)
    assert (
        Inventory(tmp_path / "hosts.yaml").peers
        == Inventory(REPOSITORY / "hosts.yaml").peers
        == ("lan", "ssh")
    )
