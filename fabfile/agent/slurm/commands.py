"""Runs Slurm's programs on the machine that submits jobs."""

from __future__ import annotations

import os
import subprocess
from typing import Any

from ...common.processes import find_program
from ..session import Session

# Users set these to shape their own listings and cancellations. They would hide our jobs from us.
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_")


def environment(session: Session) -> dict[str, str]:
    return {
        name: value for name, value in {**os.environ, **session.env}.items() if not name.startswith(_FILTERS)
    }


def locate(session: Session, program: str) -> str:
    return os.path.abspath(find_program(program, environment(session).get("PATH", os.defpath)))


def run(
    session: Session,
    argv: list[str],
    stdin: str = "",
    env: dict[str, str] | None = None,
    patience: float = 120,
) -> dict[str, Any] | None:
    """None if there is no such program."""
    try:
        done = subprocess.run(
            [locate(session, argv[0]), *argv[1:]],
            input=stdin.encode(errors="surrogateescape"),
            capture_output=True,
            env={**environment(session), **(env or {})},
            cwd=session.workdir if os.path.isdir(session.workdir) else None,
            timeout=patience,
        )
    except FileNotFoundError:
        return None
    except subprocess.TimeoutExpired:
        return {"status": 1, "stdout": "", "stderr": f"{argv[0]} gave no answer for {patience:g} s"}
    stdout, stderr = (stream.decode(errors="replace") for stream in (done.stdout, done.stderr))
    return {"status": done.returncode, "stdout": stdout, "stderr": stderr}


def jobs(session: Session, name: str) -> dict[str, Any]:
    """By name and not by id, since squeue fails on an id that it has forgotten."""
    which = [f"--user={os.getuid()}", f"--name={name}", "--all", "--states=all", "--array"]
    done = run(session, ["squeue", *which, "--noheader", "--format=%F|%K|%T|%N|%r"])
    if done is None or done["status"]:
        return {"error": done["stderr"].strip() if done else "Slurm's squeue is not on the PATH"}
    rows = [line.split("|", 4) for line in done["stdout"].splitlines() if line.count("|") >= 4]
    return {
        "jobs": [
            {
                "id": job,
                "task": int(task) if task.isdigit() else None,
                "state": state,
                "nodes": nodes,
                "reason": why,
            }
            for job, task, state, nodes, why in rows
        ]
    }
