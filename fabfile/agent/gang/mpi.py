"""Finds the mpirun that a job would run on this node, and points its daemons to the next one after a restart."""

from __future__ import annotations

import os
import re

from ...common import children
from ...common.environment import extended
from ...common.errors import RefusedError
from ...protocol.gang.mpi import GetMpirunVersion
from ...protocol.gang.supervisor import ProcessSpec
from ...protocol.request import handles
from ..session import Session

_TIMEOUT = 25
_CONTACT = re.compile(r"""\b(ess_base_jobid|ess_base_nspace|\w+_uri) +["']*([^\s"']+)""")
_NUMBER = re.compile(r"\d+\.\d+\.\d+\.\d+|(\d+)", re.ASCII)


@handles(GetMpirunVersion)
def mpirun_version(session: Session, env: dict[str, str]) -> str | None:
    folder = session.workdir if os.path.isdir(session.workdir) else "/"
    try:
        done = children.run(
            ["mpirun", "--version"], extended(session.environment, env), folder, timeout=_TIMEOUT
        )
    except FileNotFoundError:
        return None
    if done.code is None:
        raise RefusedError(f"mpirun --version gave no answer for {_TIMEOUT} s")
    if done.code:
        said = " ".join(done.stderr.split())[-500:]
        raise RefusedError(f"mpirun --version ended with status {done.code}: {said}")
    return done.stdout + done.stderr


def contact_numbers(printed: str) -> dict[str, list[str]]:
    """By option, the job id, pid and ports in the first daemon's command that mpirun has printed whole."""
    line = next((line for line in printed.split("\n")[:-1] if "_hnp_uri" in line), "")
    return {option: list(filter(None, _NUMBER.findall(value))) for option, value in _CONTACT.findall(line)}


def with_contact(daemon: ProcessSpec, numbers: dict[str, list[str]]) -> ProcessSpec:
    """The stored command of a daemon, for a new mpirun. Only digits change, and none of an address."""

    def renumber(option: re.Match[str]) -> str:
        new = iter(numbers.get(option[1], ()))

        def replace(number: re.Match[str]) -> str:
            digits = next(new, "") if number[1] else None
            if digits is not None and not re.fullmatch("[0-9]+", digits):
                raise RefusedError(f"the new mpirun's {option[1]} is unlike that of the first")
            return digits or number[0]

        return option[0].replace(option[2], _NUMBER.sub(replace, option[2]))

    command = daemon["command"]
    assert "argv" in command
    return {**daemon, "command": {"argv": [[_CONTACT.sub(renumber, word)] for (word,) in command["argv"]]}}
