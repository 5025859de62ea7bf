"""The tests' namespace nodes, with OpenSSH's default key exchange, and ways to drive and watch them."""

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from support import processes
from support.fleet import BIN, Done, Fleet, Running


class Rig(Fleet):
    def __init__(self, folder: Path, quick_logins: bool = False) -> None:
        super().__init__(folder, namespaces=True, quick_logins=quick_logins)
        sockets = self.tmp / "fabfleet-peers"  # where close_masters looks
        sockets.mkdir()
        self.ssh = f"ssh -F {self.ssh_config}"
        shared = folder / "shared_ssh_config"
        shared.write_text(
            f"ControlMaster auto\nControlPersist 600\nControlPath {sockets}/%C\nInclude {self.ssh_config}\n"
        )
        self.shared_ssh = f"ssh -F {shared}"
        self.configure(ssh={"persist": 600})

    def grow(self, count: int, **keys: object) -> list[str]:
        """Adds nodes until there are `count`, and returns all their names."""
        for number in range(len(self.servers), count):
            self.add_node(f"n{number}", **keys)
        return list(self.servers)

    def fabfleet(self, *words: object, expect: int = 0) -> Done:
        return self.begin(*words).finish(expect, timeout=None)

    def begin(self, *words: object) -> Running:
        return self.start(*words, program=[BIN / "fabfleet"])

    def sh(self, script: str) -> Done:
        return self.start(script, program=["sh", "-ec"]).finish(timeout=None)

    def at_once(self, scripts: list[str]) -> Done:
        starts = "".join(f'({script}) & pids="$pids $!"\n' for script in scripts)
        return self.sh(starts + "for pid in $pids; do wait $pid; done")

    def remote(self, alias: str, command: str, *, shared: bool = False) -> str:
        return f"{self.shared_ssh if shared else self.ssh} {alias} {shlex.quote(command)}"

    def remove(self, *paths: Path) -> None:
        """Only moves them away: ext4 is slow to make files just after many were deleted.

        It also waits for the disk, so that the next entry does not pay for this one's files.
        """
        for path in filter(Path.exists, paths):
            path.rename(tempfile.mkdtemp(dir=self.folder))
        os.sync()

    def forget_runs(self) -> None:
        self.remove(
            self.root / "results", *(self.workdir(alias) / ".fabfleet/runs" for alias in self.servers)
        )

    def start_afresh(self) -> None:
        self.forget_runs()
        self.close_masters()

    def assert_all_ok(self, count: int) -> None:
        statuses = [row["status"] for row in self.rows()]
        assert statuses == ["ok"] * count, f"{statuses.count('ok')} of {count} cells are ok"

    def delay(self, alias: str, milliseconds: int) -> None:
        """Each way. A program does it, since not every kernel has netem."""
        n, folder = list(self.servers).index(alias) + 1, self.tmp / f"vde-{alias}"
        self.network.controller.sh(
            f"export {processes.VARIABLE}={self.token}-vde;"
            f"for tap in a{n} b{n}; do ip tuntap add $tap mode tap; ip link set $tap up; done;"
            f"ip link add far{n} type bridge; ip link set far{n} up; ip link set v{n} master far{n};"
            f"ip link set a{n} master far{n}; ip link set b{n} master br0; exec </dev/null >{folder}.log 2>&1;"
            f"vde_switch --daemon --hub --tap a{n} --sock {folder};"
            f"setsid -f sh -c 'sleep infinity | wirefilter -v {folder}:tap://b{n} -d {milliseconds}'"
        )

    def close(self) -> None:
        processes.kill(processes.started_by(f"{self.token}-vde"))
        super().close()


@contextlib.contextmanager
def rig() -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Rig(Path(folder))) as made:
        yield made


def proc_figure(pid: int, field: str) -> int:
    """From /proc/PID/status, or 0 once the process has gone."""
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text(), re.M):
            return int(match[1])
    return 0


def while_running(running: Running, pause: float) -> Iterator[int]:
    """Yields its pid, again and again, until it has ended."""
    process: subprocess.Popen[bytes] = running.process
    while process.poll() is None:
        yield process.pid
        time.sleep(pause)
