"""What a gang that forms a run leaves on a node: a log for each process, and how each one ended."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from typing import Any

from ...common import processes
from ...common.command import expand_home
from ...common.errors import RefusedError
from ...common.files import read_json, remove_tree, safe_name, write_json
from .. import facts
from ..session import Session

FORMAT = 1
_STATE = "state.json"
_MAX_PIECE = 2**22
_STOP_SECONDS = 30


def _folder(session: Session, run: str, workdir: str) -> str:
    return os.path.join(expand_home(workdir), ".fabfleet", "gangs", safe_name(run), safe_name(session.alias))


def _log_path(folder: str, name: str) -> str:
    return os.path.join(folder, safe_name(name) + ".log")


class Record:
    """The keeper's side. A full disk loses log lines, and ends no process."""

    def __init__(self, session: Session, run: str) -> None:
        self._folder = _folder(session, run, session.workdir)
        self._names: dict[int, str] = {}
        self._codes: dict[str, int | None] = {}
        self._state = {"format": FORMAT, "keeper": processes.identify(os.getpid()), "codes": self._codes}
        os.makedirs(self._folder, exist_ok=True)
        write_json(os.path.join(self._folder, _STATE), self._state)

    def add(self, specs: list[dict[str, Any]]) -> None:
        for spec in specs:
            self._names[spec["number"]] = spec["name"]
            self._codes[spec["name"]] = None
        self._save()

    def log(self, number: int, data: bytes) -> None:
        with contextlib.suppress(OSError), open(_log_path(self._folder, self._names[number]), "ab") as file:
            file.write(data)

    def note_exit(self, number: int, code: int) -> None:
        self._codes[self._names[number]] = code
        self._save()

    def finish(self, stopped: bool) -> None:
        self._state["ending"] = "stopped" if stopped else "finished"
        self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):
            write_json(os.path.join(self._folder, _STATE), self._state)


def _read_state(session: Session, run: str, workdir: str) -> dict[str, Any]:
    state: dict[str, Any] = read_json(os.path.join(_folder(session, run, workdir), _STATE), {})
    if state.get("format", FORMAT) > FORMAT:
        raise RefusedError("a newer fabfleet started this run. Upgrade this one.")
    return state


def report(session: Session, run: str, workdir: str) -> dict[str, Any]:
    """`codes` has None for a process that runs or was ended. `ending` is None while the keeper lives."""
    state = _read_state(session, run, workdir)
    if state and "ending" not in state and processes.is_alive(state["keeper"]):
        return {"codes": state["codes"], "ending": None}
    facts.busy(session)  # ends what a killed keeper left
    state = _read_state(session, run, workdir)
    return {"codes": state.get("codes", {}), "ending": state.get("ending", "lost" if state else "absent")}


def stop(session: Session, run: str, workdir: str) -> dict[str, Any]:
    keeper = _read_state(session, run, workdir).get("keeper")
    if keeper and processes.is_alive(keeper):
        processes.send([keeper[0]], signal.SIGTERM)
        give_up = time.monotonic() + _STOP_SECONDS
        while processes.is_alive(keeper):
            if time.monotonic() > give_up:
                processes.send([keeper[0]], signal.SIGKILL)
            time.sleep(0.02)
    return report(session, run, workdir)


def send_logs(session: Session, run: str, workdir: str, offsets: dict[str, int]) -> None:
    """Sends each log from its offset on: its name, then its bytes."""
    for name, offset in offsets.items():
        with (
            contextlib.suppress(FileNotFoundError),
            open(_log_path(_folder(session, run, workdir), name), "rb") as file,
        ):
            file.seek(offset)
            left = os.fstat(file.fileno()).st_size - offset
            while left > 0 and (piece := file.read(min(left, _MAX_PIECE))):
                left -= len(piece)
                session.wire.send({"log": name}, flush=False)
                session.wire.send_bytes(piece)


def remove(session: Session, run: str, workdir: str) -> None:
    folder = _folder(session, run, workdir)
    remove_tree(folder)
    with contextlib.suppress(OSError):  # another node may share the folder above
        os.rmdir(os.path.dirname(folder))
