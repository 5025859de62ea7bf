"""How a caller gets the output of launched processes."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..gang.gang import OnLine

OnOutput = Callable[[str, str, bool], None]
"""Gets a process's tag such as `[a worker 0]`, one line, and whether that came on stderr."""


def as_on_line(on_output: OnOutput | None) -> OnLine:
    from ..gang.process import STDERR

    return lambda process, stream, line: on_output(process.tag, line, stream == STDERR) if on_output else None
