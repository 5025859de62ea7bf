"""A gang's output in the terminal."""

import sys

from ..gang.gang import OnLine
from ..gang.process import STDOUT, Process
from ..reports.text import printable


def line_printer(keep_stdout_clear: bool) -> OnLine:
    def show(process: Process, stream: int, line: str) -> None:
        file = sys.stdout if stream == STDOUT and not keep_stdout_clear else sys.stderr
        file.write(printable(f"{process.tag} {line}") + "\n")
        file.flush()

    return show
