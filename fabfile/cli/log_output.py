"""Prints pieces of logs."""

import codecs
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from ..reports.text import printable
from .console import say


def _decoded(pieces: Iterable[tuple[str, bytes]]) -> Iterator[tuple[str, str]]:
    """A character may be split between two pieces."""
    decoders: dict[str, codecs.IncrementalDecoder] = defaultdict(
        lambda: codecs.getincrementaldecoder("utf-8")("replace")
    )
    return ((name, decoders[name].decode(data)) for name, data in pieces if data)


def gather_logs(pieces: Iterable[tuple[str, bytes]]) -> dict[str, str]:
    texts: dict[str, list[str]] = defaultdict(list)
    for name, text in _decoded(pieces):
        texts[name].append(text)
    return {name: "".join(parts) for name, parts in texts.items()}


def print_logs(pieces: Iterable[tuple[str, bytes]], *, headed: bool) -> None:
    current, line_is_open = None, False
    for name, text in _decoded(pieces):
        if headed and name != current:
            sys.stdout.write("\n" * line_is_open + printable(f"== {name} ==\n"))
        sys.stdout.write(printable(text))
        sys.stdout.flush()
        current, line_is_open = name, not text.endswith(("\n", "\r"))
    sys.stdout.write("\n" * line_is_open)
    if current is None:
        say("There is no such log yet.")
