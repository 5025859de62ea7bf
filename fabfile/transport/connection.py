"""Fabric's Connection, carried by the system's OpenSSH instead of paramiko."""

import math
import os
import random
import re
import time
from collections.abc import Mapping

import fabric
from fabric.runners import Result

from ..common.command import quote
from ..common.wire import CHUNK
from ..errors import NodeError, UnreachableError
from ..inventory.inventory import SshSettings
from ..inventory.node import Node
from . import ssh
from .channel import Channel
from .gate import LoginGate

MAX_OUTPUT = 16 * 2**20

# One brace group, so that the shell has read all of it before anything else is sent. The watchdog ends the
# login's own process group when stdin closes, which is how Ctrl-C and a lost connection arrive.
_RUN = """{{ exec 3<&0 2>&1; printf '%s\\n' '{marker}'
( trap '' TERM HUP; read line <&3; kill -TERM 0; sleep 2; kill -KILL 0 ) >/dev/null 2>&1 &
watchdog=$!
( {script}
) </dev/null 3<&-
status=$?; kill -KILL $watchdog; printf '%s %s\\n' '{marker}' $status; exit 0; }}
"""

_gate = LoginGate()


def shell_path(path: str) -> str:
    """`path` quoted for sh, with a leading `~` left to mean the node's home."""
    home = re.match(r"~[\w.-]*(/|$)", path)
    return home[0] + quote(path[home.end() :]) if home and home[1] else path if home else quote(path)


def new_marker() -> str:
    return "fabfleet-" + os.urandom(8).hex()


class NodeConnection(fabric.Connection):  # type: ignore[misc]
    """A node, over SSH or on this machine. All that the login shell ever sees is `sh -s`."""

    # Class attributes, or Fabric would store these in its config.
    node: Node = None  # type: ignore[assignment]
    settings: SshSettings = None  # type: ignore[assignment]
    login_prints = False

    def __init__(self, node: Node, settings: SshSettings) -> None:
        # Its own, since Fabric's constructor empties and refills a config, which other threads would see.
        # Lazy, so that paramiko never reads the user's ssh config: OpenSSH does.
        config = fabric.Config(lazy=True)
        super().__init__(node.alias.replace("@", "_").replace(":", "_"), config=config)
        self.node = node
        self.settings = settings

    def open(self) -> None:
        raise TypeError("paramiko, which checks no host keys, is never used: call run() or start()")

    def start(self, script: str, marker: str) -> tuple[Channel, bytes]:
        """Runs a script that prints `marker` on a line. Returns its channel and the rest of that line."""
        shell = ["/bin/sh", "-s"]
        argv = (
            shell if self.node.local else [*ssh.ssh_options(self.node, self.settings), self.node.host, *shell]
        )
        patience = 2 * self.settings.connect_timeout + 5
        give_up = time.monotonic() + self.settings.connect_timeout
        while True:
            channel, began = _gate.start(
                argv, script.encode(errors="surrogateescape"), self.settings.connect_timeout
            )
            try:
                answer = channel.read_past(marker.encode(), patience)
            except TimeoutError:
                channel.close(0)
                raise UnreachableError(
                    f"no shell started within {patience:g} s. Look for a login script that waits for input: "
                    + ssh.by_hand(self.node, self.settings)
                ) from None
            if answer:
                _gate.note_login(began)
                channel.logged_in = True
                self.login_prints = bool(answer[0])
                return channel, answer[1]
            errors = channel.errors()
            channel.close(0)
            if not ssh.was_turned_away(errors) or time.monotonic() > give_up:
                cause = ssh.explain(errors, self.node, self.settings)
                raise UnreachableError(cause, is_refusal=ssh.is_refusal(errors))
            time.sleep(random.uniform(0.1, 0.5))

    def run(
        self, command: str, *, env: Mapping[str, str] | None = None, timeout: float | None = None
    ) -> Result:
        """Runs a script under sh, with no agent. Both streams arrive as `stdout`, in their order."""
        marker = new_marker()
        exports = "".join(f"export {name}={quote(value)}; " for name, value in (env or {}).items())
        channel, _ = self.start(_RUN.format(marker=marker, script=exports + command), marker)
        try:
            output, status = _read_output(channel, marker.encode(), timeout)
        except TimeoutError:
            raise NodeError(f"the command was ended after {timeout:g} s") from None
        finally:
            channel.close(4)
        return Result(connection=self, command=command, stdout=output, exited=status, hide=("stdout",))


def _read_output(channel: Channel, marker: bytes, timeout: float | None) -> tuple[str, int]:
    deadline = time.monotonic() + (timeout or math.inf)
    ending = re.compile(marker + rb" (\d+)\n")
    output = bytearray()
    dropped = 0
    while not (end := ending.search(output, max(0, len(output) - CHUNK - 100))):
        if len(output) > 2 * MAX_OUTPUT:
            dropped += len(output) - MAX_OUTPUT
            del output[:-MAX_OUTPUT]
        if time.monotonic() > deadline:
            raise TimeoutError
        data = channel.read(deadline - time.monotonic())
        if not data:
            raise UnreachableError("the connection was lost while the command ran")
        output += data
    notice = f"[the first {dropped:,} bytes are left out]\n" if dropped else ""
    return notice + output[: end.start()].decode(errors="replace"), int(end[1])
