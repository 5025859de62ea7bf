"""Prints pieces of logs."""

import sys
from collections.abc import Iterable

from ..reports.text import printable
from .console import say


def print_logs(pieces: Iterable[tuple[str, str]], *, headed: bool) -> None:
    current, line_is_open = None, False
    for name, text in pieces:
        if headed and name != current:
            sys.stdout.write("\n" * line_is_open + printable(f"== {name} ==\n"))
        sys.stdout.write(printable(text))
        sys.stdout.flush()
        current, line_is_open = name, not text.endswith(("\n", "\r"))
    sys.stdout.write("\n" * line_is_open)
    if current is None:
        say("There is no such log yet.")
