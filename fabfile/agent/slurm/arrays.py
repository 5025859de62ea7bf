"""A sweep's job arrays, on the machine that submits them. Its disk is shared with the compute nodes.

arrays/NAME.json records an array once Slurm has it: round, job id, and each task's cells. Task K of that
array has its journal in tasks/NAME-K/.
"""

from __future__ import annotations

import os
import re
import shutil
from typing import Any

from ...common.command import quote
from ...common.errors import RefusedError
from ...common.files import list_folder, read_json, read_tail, write_json
from ..programs import PACKAGE, PACKAGE_FOLDER, program
from ..session import Session
from ..sweep.batch import write_batch
from ..sweep.delivery import checked_offset, send_attempts, send_outputs
from ..sweep.journal import FILE_NAME
from ..sweep.status import journals_in
from . import commands

_SCRIPT = """#!/bin/sh
for python in {pythons}; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null &&
        exec "$python" {arguments} {tasks}"${{SLURM_ARRAY_TASK_ID:-0}}" "$SLURMD_NODENAME"
done
echo "there is no Python 3.9 or newer on $SLURMD_NODENAME"
exit 1
"""


def submit(
    session: Session, folder: str, settings: dict[str, Any], tasks: list[list[list[Any]]], options: list[str]
) -> None:
    """Submitting and recording are one request, so a controller that dies cannot come between them."""
    folder = os.path.join(session.state, folder)
    name = os.urandom(4).hex()
    settings = {**settings, "code": os.path.join(session.state, settings["code"]), "env": session.env}
    for number, tickets in enumerate(tasks):
        write_batch(f"{folder}/tasks/{name}-{number}", settings, tickets)
    # A copy of this agent, since the compute nodes may not see the home folder.
    runner = f"{folder}/arrays/{name}"
    shutil.copytree(PACKAGE_FOLDER, f"{runner}/{PACKAGE}")
    python, *arguments = program("sweep.batch", home=runner)
    script = _SCRIPT.format(
        pythons=" ".join(map(quote, [settings["values"]["python"], python, "python3"])),
        arguments=" ".join(map(quote, arguments)),
        tasks=quote(f"{folder}/tasks/{name}-"),
    )
    argv = ["sbatch", *options, f"--chdir={runner}", "--output=%a.out", "--error=%a.out", "--parsable"]
    done = commands.run(session, argv, script, patience=300)
    jobs = re.findall(r"^(\d+)(?:;\S+)?$", done["stdout"], re.M) if done and not done["status"] else []
    if not jobs:
        raise RefusedError(
            (done["stderr"] or done["stdout"]).strip() if done else "sbatch is not on the PATH"
        )
    cells = [[ticket[0] for ticket in tickets] for tickets in tasks]
    write_json(runner + ".json", {"name": name, "round": settings["round"], "job": jobs[-1], "tasks": cells})


def submitted(session: Session, folder: str) -> list[dict[str, Any]]:
    arrays = os.path.join(session.state, folder, "arrays")
    return [read_json(f"{arrays}/{name}") for name in list_folder(arrays) if name.endswith(".json")]


def last_words(session: Session, folder: str, name: str, task: int) -> str:
    """What Slurm or the runner printed last in a task."""
    output = read_tail(os.path.join(session.state, folder, "arrays", name, f"{task}.out"), 1000)
    return "".join(output.decode(errors="replace").strip().splitlines()[-1:])


def deliver(
    session: Session, folder: str, cursors: dict[str, list[int]], outputs: dict[str, str] | None, last: bool
) -> None:
    """`outputs` are those known so far, and need to be given only once."""
    folder = os.path.join(session.state, folder)
    known = session.kept.setdefault("outputs", outputs)
    news = []
    for name, path in journals_in(folder).items():
        # Opened, not just looked at: only that makes NFS fetch what another machine wrote.
        with open(os.path.join(path, FILE_NAME), "rb") as file:
            start, end = checked_offset(file.fileno(), cursors.get(name)), os.fstat(file.fileno()).st_size
        news += [(name, path, start, end)] if end > start else []
    if news or last:
        send_outputs(session.wire, folder, known)
    for name, path, start, end in news:
        with open(os.path.join(path, FILE_NAME), "rb") as file:
            send_attempts(session.wire, name, path, file.fileno(), start, end)
