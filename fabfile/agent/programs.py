"""Starts parts of the agent as programs of their own."""

from __future__ import annotations

import os
import sys

PACKAGE = __name__.partition(".")[0]
"""The name that the agent was installed under. It differs between an SSH login and a Dask worker."""
PACKAGE_FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def program(module: str, *arguments: str, home: str | None = None) -> list[str]:
    """The command line that runs `main` of a module of agent/. `home` holds another copy of the package."""
    parent = home or os.path.dirname(PACKAGE_FOLDER)
    code = (
        f"import sys; sys.path.insert(0, {parent!r}); from {PACKAGE}.agent.copies import hold; hold(); "
        f"from {PACKAGE}.agent.{module} import main; main()"
    )
    return [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", code, *arguments]
