"""One process of a gang: what to start, and what is known of it so far."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from ..config.placeholders import Command
from ..protocol.gang.supervisor import ProcessSpec

STDOUT, STDERR = 1, 2
LAST_LINES = 20
MAX_LINE = 64 * 2**20
_KEPT_OF_A_LINE = 1000


@dataclass(frozen=True, eq=False)
class Process:
    node: str
    role: str
    rank: int | None
    """None for a role that only one process has."""
    command: Command
    values: Mapping[str, str] = field(default_factory=dict)
    """For the command's placeholders. The node adds {node} and {python}."""
    env: Mapping[str, str] = field(default_factory=dict)
    """A variable that names itself extends the node's value."""
    default_env: Mapping[str, str] = field(default_factory=dict)
    """Set only where neither the node's login nor hosts.yaml has them."""
    cwd: str = "."
    ready: int | re.Pattern[str] | None = None
    """It counts as ready once this port listens, or this pattern shows in a line of its output."""
    service: bool = False
    """A service is ended when the others have finished. Its failure still ends the gang."""
    hosted: bool = False
    """Another of the gang's processes will start it, by running its `Progress.script` with sh."""

    @property
    def name(self) -> str:
        return self.role if self.rank is None else f"{self.role}-{self.rank}"

    @property
    def tag(self) -> str:
        """What its lines of output begin with."""
        return f"[{self.node} {self.role}{'' if self.rank is None else f' {self.rank}'}]"

    def __str__(self) -> str:
        return f"{self.role}{'' if self.rank is None else f' {self.rank}'} on {self.node}"

    def for_node(self, number: int) -> ProcessSpec:
        return {
            "number": number,
            "name": self.name,
            "command": self.command.spec,
            "values": dict(self.values),
            "env": dict(self.env),
            "default_env": {"PYTHONUNBUFFERED": "1", **self.default_env},
            "cwd": self.cwd,
            "port": self.ready if isinstance(self.ready, int) else None,
            "service": self.service,
            "hosted": self.hosted,
        }


class Progress:
    def __init__(self, process: Process) -> None:
        self.process = process
        self.ready = False
        self.script: str | None = None
        self.exit_code: int | None = None
        """Stays None for a process that the gang ended."""
        self.exited_at = 0.0
        """On this machine's monotonic clock."""
        self.last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self.last_stdout = ""
        """Its last line of stdout that is not blank, whole."""
        self._unfinished = {STDOUT: bytearray(), STDERR: bytearray()}

    def take(self, stream: int, data: bytes) -> list[str]:
        """The lines that `data` completes. No data means the end. A progress bar's redraws count as lines."""
        unfinished = self._unfinished[stream]
        unfinished += data
        # A last \r waits, since it may be half of \r\n.
        start = max(0, len(unfinished) - len(data) - 1)
        end = max(unfinished.rfind(b"\n", start), unfinished.rfind(b"\r", start, -1)) + 1
        if not data or len(unfinished) > MAX_LINE:
            end = len(unfinished)
        lines = [line.decode(errors="replace") for line in unfinished[:end].splitlines()]
        del unfinished[:end]
        self.last_lines.extend(line[:_KEPT_OF_A_LINE] for line in lines[-LAST_LINES:])
        if stream == STDOUT:
            self.last_stdout = next((line for line in reversed(lines) if line.strip()), self.last_stdout)
        pattern = self.process.ready
        if not self.ready and isinstance(pattern, re.Pattern):
            self.ready = any(map(pattern.search, [*lines, unfinished[-4096:].decode(errors="replace")]))
        return lines
