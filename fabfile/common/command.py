"""Fills in a command that config/placeholders.py compiled."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TypedDict, Union, final


@final
class ArgumentList(TypedDict):
    argv: list[list[str]]
    """Each word is literal text and placeholders' names in turn, beginning and ending with text."""


@final
class ShellScript(TypedDict):
    sh: str
    names: list[str]
    """The placeholders that the script reads from shell variables, in the order of those variables."""


CommandSpec = Union[ArgumentList, ShellScript]
"""A compiled command, as it travels and as journals store it."""


def shell_variable(position: int) -> str:
    return f"_fabfleet{position}"


def quote(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def fill_text(parts: list[str], values: Mapping[str, str]) -> str:
    return "".join(values[part] if position % 2 else part for position, part in enumerate(parts))


def assignments(spec: ShellScript, words: Mapping[str, str]) -> str:
    """Sets the variables that a string command reads. `words` are in the shell's syntax already."""
    return "".join(f"{shell_variable(at)}={words[name]}; " for at, name in enumerate(spec["names"]))


def fill_command(spec: CommandSpec, values: Mapping[str, str]) -> list[str]:
    if "argv" in spec:
        return [fill_text(word, values) for word in spec["argv"]]
    words = {name: quote(values[name]) for name in spec["names"]}
    return ["/bin/sh", "-c", assignments(spec, words) + spec["sh"]]


def expand_home(path: str) -> str:
    """A `workdir` as this node sees it. A relative one starts at home."""
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))
