"""The signed links between the nodes of a detached job, and what their messages can change."""

import contextlib
import select
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fabfile.agent.gang.mpi import contact_numbers, with_contact
from fabfile.agent.gang.peer_monitor import LinkLostError, PeerMonitor
from fabfile.common.errors import RefusedError
from support.waiting import wait_until


def wait(files, timeout):
    return set(select.select(list(files), [], [], min(timeout, 0.05))[0])


@pytest.fixture
def first():
    """The first node's end, and a function that makes that of the second."""
    meeting = {"address": "127.0.0.1", "port": 0, "key": "ab" * 32, "nodes": ["a", "b"]}
    with contextlib.ExitStack() as stack:
        monitor = stack.enter_context(contextlib.closing(PeerMonitor(meeting, "a", wait)))
        meeting["port"] = monitor._listener.getsockname()[1]

        def join(**changes):
            return stack.enter_context(contextlib.closing(PeerMonitor(meeting | changes, "b", wait)))

        yield monitor, join, (meeting["address"], meeting["port"])


def next_message(monitor):
    found = []
    wait_until(lambda: found.append(monitor.receive(1)) or found[-1] is not None)
    return found[-1]


def test_strangers_neither_join_nor_keep_a_node_from_joining(first):
    monitor, join, address = first
    with ThreadPoolExecutor() as threads, contextlib.ExitStack() as strangers:
        admitted = threads.submit(monitor.admit_all)
        for garbage in [b"", b"\0\0\0\1", b"GET / HTTP/1.1\r\n" * 9] * 40:
            strangers.enter_context(socket.create_connection(address)).sendall(garbage)
        with pytest.raises(LinkLostError):
            next_message(join(key="cd" * 32))
        assert not admitted.done()
        second = join()
        admitted.result(30)
    second.send({"kind": "done"})
    monitor.send(b"\0" * 100_000)
    assert (next_message(monitor), next_message(second)) == ({"kind": "done"}, b"\0" * 100_000)
    assert monitor._listener.fileno() == -1


@pytest.mark.parametrize("fault", ["changed", "repeated", "sent back"])
def test_a_message_that_was_tampered_with_is_not_delivered(first, fault):
    monitor, join, _ = first
    second = join()
    monitor.admit_all()
    at_first, at_second = monitor._links[1].connection, second._links[0].connection
    monitor.send({"kind": "again"})
    wait_until(lambda: wait([at_second], 1))
    frame = at_second.recv(1000, socket.MSG_PEEK if fault == "repeated" else 0)
    if fault == "repeated":
        assert next_message(second) == {"kind": "again"}
    sender, receiver = (at_second, monitor) if fault == "sent back" else (at_first, second)
    sender.sendall(frame.replace(b"again", b"start") if fault == "changed" else frame)
    with pytest.raises(LinkLostError, match="wrong signature"):
        next_message(receiver)


def test_a_new_mpirun_changes_only_the_numbers_in_a_daemons_command():
    line = '/opt/mpi4/orted -mca ess_base_jobid "{0}" -mca ess_base_vpid 1 -mca orte_hnp_uri "{0}.0;tcp://{1}:{2}"'
    daemon = {"command": {"argv": [["sh"], [line.format(77, "10.0.0.1", 4000)]]}}
    assert not contact_numbers(line.format(123, "10.0.0.1", 50))  # The line may not be whole yet.
    numbers = contact_numbers(line.format(123, "10.9.9.9", 5000) + "\n")
    assert with_contact(daemon, numbers)["command"]["argv"] == [["sh"], [line.format(123, "10.0.0.1", 5000)]]
    with pytest.raises(RefusedError):
        with_contact(daemon, numbers | {"ess_base_jobid": ["1; true"]})
