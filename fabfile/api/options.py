"""A method's arguments, read with the same types and errors as settings in files."""

from __future__ import annotations

import os
import shlex
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ..config.placeholders import Command, compile_command, literal_command
from ..config.value import Section, Value
from ..errors import InputError, Say

PathLike = str | os.PathLike[str]
Time = float | str
"""Seconds, or a time such as `30m`."""
CommandLike = str | Sequence[str]
Config = PathLike | Mapping[str, Any]
"""A sweep file, or a mapping with its keys."""


class Words(list[str]):
    """A command that has no placeholders, such as what follows `--` on the command line."""


class Options(Section):
    """The arguments that were given, under their flags' names: `options.read("per-node", Value.count, 1)`."""

    def __init__(self, task: str, /, **given: Any) -> None:
        super().__init__(Value(None, task))
        self.words = given.pop("cmd") if isinstance(given.get("cmd"), Words) else None
        for name, data in given.items():
            if data is not None and data is not False and not (isinstance(data, list) and not data):
                flag = name.rstrip("_").replace("_", "-")
                self[flag] = Value.of(data, f"--{flag}")

    def required(self, key: str) -> Value:
        if key not in self:
            raise InputError(f"{self.origin.source} needs --{key}")
        return self[key]

    @property
    def has_command(self) -> bool:
        return bool(self.words) or "cmd" in self

    def command(self, placeholders: Collection[str], say: Say) -> Command:
        command = (
            literal_command(self.words) if self.words else compile_command(self.required("cmd"), placeholders)
        )
        command.warn(say)
        return command

    @property
    def command_text(self) -> str:
        """As a log shows it."""
        given = self.or_blank("cmd")
        return given.data if isinstance(given.data, str) else shlex.join(self.words or given.texts())


def assignments(env: Any) -> Any:
    """A mapping of variables as the NAME=VALUE words that `--env` takes."""
    return [f"{name}={value}" for name, value in env.items()] if hasattr(env, "items") else env
