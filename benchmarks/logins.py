"""Tasks whose time goes into starting up and logging in."""

import contextlib
import os
import subprocess
import sys

from support.fleet import BIN, REPOSITORY

from .measure import Entry, Scoreboard
from .rig import Rig, proc_figure, rig, while_running

_CONNECT_TIMEOUT = 10
_FAN_OUT = 64
"""As many logins at a time as clush makes."""


def execute(board: Scoreboard) -> None:
    with rig() as fleet:
        for count in (18, 64):
            _execute(board, fleet, count)


def _execute(board: Scoreboard, fleet: Rig, count: int) -> None:
    nodes = ",".join(fleet.grow(count))

    def clush(ssh: str) -> None:
        fleet.run("-S", "-b", "-w", nodes, "-o", ssh.removeprefix("ssh "), "true", program=[BIN / "clush"])

    def ours() -> None:
        fleet.fabfleet("exec", "--cmd", "true")

    entries = {
        "clush": Entry(lambda: clush(fleet.ssh), fleet.close_masters),
        "fabfleet, first call": Entry(ours),
        "fabfleet, repeated": Entry(ours),
        "clush over warm masters": Entry(lambda: clush(fleet.shared_ssh), lambda: clush(fleet.shared_ssh)),
    }
    peer, first, repeated, _ = board.race(f"true on {count} nodes", entries, short=count < 32).values()
    board.at_most(f"exec on {count} nodes: first call ÷ clush", first / peer, 1.3)
    board.at_most(f"exec on {count} nodes: repeated ÷ clush", repeated / peer, 0.4)


def list_tasks(board: Scoreboard) -> None:
    def entry(*argv: object) -> Entry:
        words = list(map(str, argv))
        return Entry(lambda: subprocess.run(words, cwd=REPOSITORY, check=True, stdout=subprocess.DEVNULL))

    entries = {
        "inv --list": entry(BIN / "inv", "--list"),
        "import fabric": entry(sys.executable, "-c", "import fabric"),
    }
    ours, fabric = board.race("Starting up", entries, short=True).values()
    board.at_most("inv --list ÷ import fabric", ours / fabric, 1.3)


def status(board: Scoreboard) -> None:
    with rig() as fleet:
        dead = fleet.grow(200)[5::10]
        alive = ",".join(alias for alias in fleet.servers if alias not in dead)
        for alias in dead:
            fleet.network.cut(alias)
        fleet.configure(ssh={"connect_timeout": _CONNECT_TIMEOUT})
        threads, files = [], []

        def look() -> None:
            running = fleet.begin("status", "--json")
            seen = [(0, 0)]
            for pid in while_running(running, 0.1):
                with contextlib.suppress(OSError):
                    seen.append((proc_figure(pid, "Threads"), len(os.listdir(f"/proc/{pid}/fd"))))
            unreachable = [n["alias"] for n in running.finish(1).json["nodes"] if not n["reachable"]]
            assert unreachable == dead, unreachable
            threads.append(max(count for count, _ in seen))
            files.append(max(count for _, count in seen))

        def plain_ssh() -> None:
            login = f"{fleet.ssh} -o ConnectTimeout={_CONNECT_TIMEOUT} NODE echo NODE"
            done = fleet.sh(
                f"printf '%s\\n' {' '.join(fleet.servers)} | xargs -P {_FAN_OUT} -I NODE sh -c '{login} || :'"
            )
            assert sorted(done.stdout.split()) == sorted(alive.split(",")), done.stderr

        fleet.fabfleet("status", "--nodes", alive)  # leaves the agent on each
        entries = {
            f"plain ssh, {_FAN_OUT} at a time": Entry(plain_ssh, fleet.close_masters),
            "fabfleet, first call": Entry(look),
            "fabfleet, repeated": Entry(look),
        }
        peer, first, repeated = board.race("status on 200 nodes, 20 of them silent", entries).values()
    board.show("Its peak use", {"threads": threads, "file descriptors": files}, "count")
    board.at_most("status on 200 nodes: first call ÷ plain parallel ssh", first / peer, 1.3)
    # A tenth on top, for starting the program and printing the table.
    board.at_most("status on 200 nodes: repeated ÷ connect timeout", repeated / _CONNECT_TIMEOUT, 1.1)
