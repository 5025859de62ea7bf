"""Messages for the terminal."""

import contextlib
import json
import sys
from collections.abc import Mapping
from typing import Any

from ..reports.text import printable


def say(message: str) -> None:
    """On stderr. A terminal that has gone away stops no work."""
    with contextlib.suppress(OSError):
        sys.stderr.write(printable(message) + "\n")
        sys.stderr.flush()


def say_failures(reasons: Mapping[str, str]) -> None:
    from ..inventory.names import fold_reasons

    for message in fold_reasons(reasons):
        say(message)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
