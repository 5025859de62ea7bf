"""`pass_env`: variables of this machine that work on the nodes is given. Only their names are ever stored."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from ..config.value import Value
from ..errors import InputError


def read_names(value: Value) -> tuple[str, ...]:
    """No message quotes an entry, since it may be the secret itself, as after `--env $TOKEN`."""
    if isinstance(value.data, dict):
        raise value.error("expected a list of names, such as [HF_TOKEN]. The values come from your shell.")
    names = []
    for item in value.items():
        if "=" in item.text():
            raise item.error("takes a variable's name without a value, which comes from your shell")
        for name in re.findall(r"[^,\s]+", item.text()):
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise item.error("expected a variable's name, such as HF_TOKEN, without a $")
            names.append(name)
    return tuple(dict.fromkeys(names))


def present_values(names: Iterable[str]) -> dict[str, str]:
    """For a login that may only look at work, and so does without the missing ones."""
    return {name: os.environ[name] for name in names if name in os.environ}


def passed_values(names: Iterable[str]) -> dict[str, str]:
    """For work that is about to start."""
    names = list(dict.fromkeys(names))
    if missing := [name for name in names if name not in os.environ]:
        verb, them = ("is", "it") if len(missing) == 1 else ("are", "them")
        raise InputError(
            f"{', '.join(missing)} {verb} not set here, but pass_env or --env names {them}. Export {them} first."
        )
    return present_values(names)
