"""The processes of one test, which are found by a variable that everything it starts inherits."""

import contextlib
import ctypes
import os
import signal
import struct

VARIABLE = "FABFLEET_TEST"


def _read(pid, name):
    """Without file objects, which would take most of the time: each test goes through all processes several times."""
    data = b""
    try:
        fd = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            while piece := os.read(fd, 2**16):
                data += piece
        finally:
            os.close(fd)
    except OSError:
        return b""
    return data


def started_by(token):
    """Command lines by pid."""
    entry = f"\0{VARIABLE}={token}\0".encode()
    return {
        int(pid): _read(pid, "cmdline").replace(b"\0", b" ").decode(errors="replace").strip()
        for pid in os.listdir("/proc")
        if pid.isdigit() and entry in b"\0%b\0" % _read(pid, "environ")
    }


def _network(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/net")


def sharing_a_network_with(holders):
    networks = set(map(_network, holders)) - {None, _network("self")}
    return [int(pid) for pid in os.listdir("/proc") if pid.isdigit() and _network(pid) in networks]


def is_alive(pid):
    return _read(pid, "stat").rpartition(b")")[2].split()[:1] not in ([], [b"Z"])


def parent_of(pid):
    fields = _read(pid, "stat").rpartition(b")")[2].split(None, 2)
    return int(fields[1]) if fields else None


def descendants(pid):
    parents = {int(name): parent_of(name) for name in os.listdir("/proc") if name.isdigit()}
    found = [pid]
    for ancestor in found:
        found += [child for child, parent in parents.items() if parent == ancestor]
    return found[1:]


def take_longer_turns():
    """Lets this process and its children keep a processor for 20 ms at a time. Linux heeds that from version 6.12.

    With the usual 1.4 ms, a dozen Pythons that start at once lose a tenth of their time refilling the caches.
    """
    system = os.uname()
    if system.sysname == "Linux" and (sched_setattr := {"x86_64": 314, "aarch64": 274}.get(system.machine)):
        attributes = struct.pack("=IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, 20_000_000, 0, 0)
        ctypes.CDLL(None).syscall(sched_setattr, 0, attributes, 0)


def kill(pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
