"""Runs `project.setup`, once for each physical folder and each state of the dependency files."""

from __future__ import annotations

import os
from typing import TypedDict

from ...common import nfs, processes
from ...common.children import spawn
from ...common.environment import CommandSpec, fill_command
from ...common.errors import RefusedError
from ...common.files import list_folder, read_json, write_json
from ...common.trees import flush_disk, flush_tree
from ...common.wire import CHUNK
from ...protocol.deploy import RunSetup, SetupStarted
from ...protocol.journal import HEARTBEAT, HEARTBEAT_SECONDS
from ...protocol.request import handles
from ..reservations import Reservation, Reservations
from ..session import Session
from .mirror import lock_workdir


class BuiltEnvironment(TypedDict, total=False):
    """What setup.json records of the last setup that succeeded."""

    stamp: str
    python: str | bool
    """The node's Python, if that is a path and it existed afterwards. Otherwise False."""
    builds: list[str]
    """The builds of `project.environment` that it has run in."""


@handles(RunSetup)
def set_up(session: Session, command: CommandSpec, stamp: str, force: bool, once: bool) -> bool:
    stamp_path = os.path.join(session.state, "setup.json")
    with lock_workdir(session):
        built: BuiltEnvironment = read_json(stamp_path, {})
        python_has_gone = built.get("python") == session.python and not os.path.exists(session.python)
        builds = built.get("builds", [])
        is_new = bool(session.activation and session.activation["build"] not in builds)
        if (built.get("stamp") == stamp or once) and not (python_has_gone or is_new or force):
            return False
        running = [] if is_new else _running_sweeps(session)  # no sweep runs in a new environment
        if running and not force:
            raise RefusedError(
                f"project.setup would change the environment under the running sweep {', '.join(running)}. "
                "Wait for it, stop it, or go ahead with: sync --force"
            )
        write_json(stamp_path, BuiltEnvironment(builds=builds))
        session.wire.send(SetupStarted(started=True))
        argv = fill_command(command, session.values)
        code, output = run_logged(session, argv, session.environment, session.workdir, "setup.log")
        if code:
            last_lines = "".join(f"\n  {line}" for line in output.splitlines()[-15:])
            raise RefusedError(f"project.setup ended with status {code}:{last_lines}")
        # A power cut must not leave the stamp without what the command has built.
        flush_disk(session.workdir)
        if session.activation:
            flush_tree(session.activation["folder"])
        builds += [session.activation["build"]] if session.activation and is_new else []
        python = os.path.exists(session.python) and session.python
        write_json(stamp_path, BuiltEnvironment(stamp=stamp, python=python, builds=builds))
    return True


def _running_sweeps(session: Session) -> list[str]:
    runs = os.path.join(session.state, "runs")
    names = set()
    for run in list_folder(runs):
        for alias in list_folder(os.path.join(runs, run)):
            path = os.path.join(runs, run, alias, HEARTBEAT)
            nfs.refresh_each([os.path.dirname(path)])
            owner = read_json(path)
            if owner and owner[2] == processes.boot_id():
                alive = processes.is_alive(owner)
            else:
                alive = bool(owner) and nfs.was_touched_within(path, 12 * HEARTBEAT_SECONDS)
            if alive:
                names.add(run.rpartition("-")[0])
    return sorted(names)


def run_logged(
    session: Session, argv: list[str], env: dict[str, str], folder: str, log_name: str
) -> tuple[int | None, str]:
    """Runs a program, and returns its exit status and the end of its output.

    If the controller goes away, the program is ended with all that it started.
    """
    mark, reservations = processes.new_mark(), Reservations(session.alias)
    with reservations.locked():
        entry = Reservation(reservations, mark, os.getpid(), "setup")
    log_path = os.path.join(session.state, log_name)
    log = os.open(log_path, os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o666)
    started = []
    try:
        child = spawn(argv, {**env, mark: ""}, folder, log, log)
        started.append(child.pid)
        code = child.wait(meanwhile=session.check_controller)
        output = os.pread(log, CHUNK, max(0, os.fstat(log).st_size - 4000)).decode(errors="replace")
    finally:
        os.close(log)
        processes.end_family(started, mark)
        with reservations.locked():
            entry.remove()
    return code, output
