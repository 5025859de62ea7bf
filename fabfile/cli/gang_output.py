"""The output of launched processes in the terminal."""

import sys

from ..api.output import OnOutput
from ..reports.text import printable


def line_printer(keep_stdout_clear: bool) -> OnOutput:
    def show(tag: str, line: str, is_stderr: bool) -> None:
        file = sys.stderr if is_stderr or keep_stdout_clear else sys.stdout
        file.write(printable(f"{tag} {line}") + "\n")
        file.flush()

    return show
