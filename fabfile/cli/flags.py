"""What a task was given, read with the same types and errors as settings in files."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..config.placeholders import Command, compile_command, literal_command
from ..config.value import Section, Value
from ..errors import InputError, suggest
from ..inventory.inventory import Inventory, find_inventory
from ..inventory.node import Node
from .console import print_json, say
from .parser import attribute

if TYPE_CHECKING:
    from ..runs.folder import RunFolder
    from .task import Flag


class Flags(Section):
    """The flags that were given, by name: `flags.read("count", Value.count, 1)`, `"json" in flags`."""

    def __init__(
        self, task: str, known: tuple[Flag, ...], given: dict[str, Any], hosts: list[str], words: list[str]
    ) -> None:
        super().__init__(Value(None, task))
        self.words = words
        """What followed `--`, exactly as typed."""
        self._hosts = hosts
        by_attribute = {attribute(flag.name): flag for flag in known}
        for name, data in given.items():
            if name not in by_attribute:
                raise InputError(f"{task} has no flag '{name}'. {suggest(name, by_attribute)}")
            if data is None or data is False or data == []:
                continue
            flag = by_attribute[name]
            source = f"--{flag.name}"
            data = [Value(item, source) for item in data] if isinstance(data, list | tuple) else data
            self[flag.name] = Value(os.fspath(data) if isinstance(data, os.PathLike) else data, source)

    def required(self, key: str) -> Value:
        if key not in self:
            raise InputError(f"{self.origin.source} needs --{key}")
        return self[key]

    @functools.cached_property
    def inventory(self) -> Inventory:
        return find_inventory(self.optional("inventory", Value.text))

    @property
    def names_nodes(self) -> bool:
        return bool(self._hosts) or "nodes" in self

    @property
    def node_choice(self) -> dict[str, Any]:
        """As it can be stored, to choose again from a later hosts.yaml."""
        if self._hosts and "nodes" in self:
            raise InputError("-H and --nodes mean the same: give only one of them")
        return {
            "nodes": ",".join(self._hosts) or self.optional("nodes", Value.text),
            "strangers": bool(self._hosts),
        }

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return self.inventory.chosen(self.node_choice)

    def command(self, known: Collection[str]) -> Command:
        """From --cmd, with these placeholders, or from the words after `--`, with none."""
        if self.words and "cmd" in self:
            raise InputError("give the command with --cmd or after --, not both")
        return literal_command(self.words) if self.words else compile_command(self.required("cmd"), known)

    def existing_run(
        self, *, ask: bool = False, kinds: Collection[str] = (), stopped_too: bool = False
    ) -> RunFolder:
        """With `ask`, several unfinished runs are a question, not a reason to take the latest."""
        from ..runs.folder import find_run

        return find_run(
            self.inventory.project, self.get("run"), _ask_which if ask else None, kinds, stopped_too
        )

    def answer(self, document: Any, text: str) -> None:
        """Prints the task's result: the document under `--json`, else the text."""
        if "json" in self:
            print_json(document)
        elif text:
            print(text)


def _ask_which(names: list[str]) -> str:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise InputError(f"several runs are unfinished: {', '.join(names)}. Say which with --run.")
    say("Several runs are unfinished:\n" + "\n".join(f"  {n}  {name}" for n, name in enumerate(names, 1)))
    print("Which one? ", end="", file=sys.stderr, flush=True)
    choice = sys.stdin.readline().strip()
    return names[int(choice) - 1] if choice.isdecimal() and 1 <= int(choice) <= len(names) else choice
