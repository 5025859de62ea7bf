"""The processes that one gang has on this node: their start, their output, their exits and their end."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable

from ...common import children, processes
from ...common.command import fill_command, quote
from ...common.environment import resolve
from ...common.errors import describe
from ...common.files import private_folder, remove_tree, replace_file
from ...common.wire import CHUNK
from ...protocol.gang.supervisor import Exited, Listening, ProcessEvent, ProcessSpec, Started
from ...protocol.resources import Holding
from ..reservations import Entry, Reservation, Reservations
from ..session import Session
from .network import is_listening

NOT_STARTED = 127
_TOUCH_SECONDS = 3600
_READS_TO_EMPTY_A_PIPE = 5
_PR_GET_CHILD_SUBREAPER = 37


class LocalProcesses:
    """Make this in a process that has no other children, because all its descendants count as the gang's."""

    def __init__(
        self,
        session: Session,
        mark: str,
        on_event: Callable[[ProcessEvent], None],
        on_output: Callable[[int, int, bytes], None],
    ) -> None:
        self._session = session
        self._mark = mark
        self._on_event = on_event
        self._on_output = on_output
        self.specs: dict[int, ProcessSpec] = {}
        """Of every process that was ever started, by its number."""
        self.has_failed = False
        self.running: dict[int, ProcessSpec] = {}
        """What the controller said of each process that has not ended, by its number."""
        self.pipes: dict[int, tuple[int, int]] = {}
        """The process and stream of each file that output comes from."""
        self.awaited_ports: dict[int, int] = {}
        self.exit_pipe: int | None = None
        self._pids: set[int] = set()
        self._reservations = Reservations(session.alias)
        self._touched = time.monotonic()
        self._folder = os.path.join(os.path.dirname(self._reservations.folder), mark)
        self._reserved: list[Holding] = []
        self._note = ""
        if session.gpus:
            from .gpus import confine

            self._note = confine(session)
        self._to_lower: set[int] = set()
        if session.sharing.get("shared"):
            from ..other_people import lower_priority

            lower_priority()
        processes.supervise()
        with self._reservations.locked():
            self._reservations.entries()
            self._entry = Reservation(self._reservations, mark, os.getpid(), "gang")

    def start(self, specs: list[ProcessSpec]) -> None:
        for spec in specs:
            number = spec["number"]
            self.running[number] = self.specs[number] = spec
            if self._note:
                self._on_output(number, 2, self._note.encode())
            try:
                script = self._start(spec)
            except OSError as error:
                self._on_output(number, 2, os.fsencode(f"cannot start: {describe(error)}\n"))
                self._exited(number, NOT_STARTED)
                continue
            self._on_event(Started(started=number, script=script))
            if spec["port"]:
                self.awaited_ports[number] = spec["port"]
        self._update_entry()

    def _update_entry(self) -> None:
        running: list[Holding] = [{"process": processes.identify(pid)} for pid in self._pids]
        with self._reservations.locked():
            self._entry.update(held=running + self._reserved)

    def keep_reservation(self, of_login: Entry) -> None:
        """Takes over the slots and GPUs of a login that is about to end."""
        self._reserved = of_login["held"]
        with self._reservations.locked():
            self._entry.update(node=of_login["node"], launch=of_login["launch"])
        self._update_entry()

    def _start(self, spec: ProcessSpec) -> str | None:
        session = self._session
        inherited = session.environment
        defaults = {name: text for name, text in spec["default_env"].items() if name not in inherited}
        env = {**session.env, **defaults, **resolve(spec["env"], {**inherited, **defaults}), self._mark: ""}
        argv = fill_command(spec["command"], {**session.values, **spec["values"]})
        cwd = os.path.normpath(os.path.join(session.workdir, spec["cwd"]))
        if spec["hosted"]:
            return self._write_script(spec["number"], argv, env, cwd)

        def on_exit(child: children.Child) -> None:
            assert child.code is not None
            self._pids.discard(child.pid)
            self._exited(spec["number"], child.code)

        ends = []
        try:
            for stream in (1, 2):
                readable, writable = os.pipe()
                ends.append(writable)
                os.set_blocking(readable, False)
                self.pipes[readable] = spec["number"], stream
            child = children.spawn(
                argv, {**os.environ, "PWD": cwd, **env}, cwd, ends[0], ends[1], on_exit=on_exit
            )
        finally:
            for end in ends:
                os.close(end)
        self._pids.add(child.pid)
        if session.sharing.get("shared"):
            self._to_lower.add(child.pid)
        return None

    def _write_script(self, number: int, argv: list[str], env: dict[str, str], cwd: str) -> str:
        """Writes what mpirun will run. The process's output and status reach us through named pipes."""
        script = os.path.join(private_folder(self._folder), str(number))
        exits = os.path.join(self._folder, "exits")
        if self.exit_pipe is None:
            self.exit_pipe = _named_pipe(exits)
        for stream in (1, 2):
            self.pipes[_named_pipe(f"{script}.{stream}")] = number, stream
        argv = children.with_loader_variables(argv, env) if sys.platform == "darwin" else argv
        exports = " ".join(f"{name}={quote(text)}" for name, text in env.items())
        lines = [
            f"exec </dev/null >{quote(script)}.1 2>{quote(script)}.2; rm -f {quote(script)}",
            f"(cd {quote(cwd)} && export {exports} && exec {' '.join(map(quote, argv))})",
            f'status=$?; echo {number} "$status" >{quote(exits)}; exit "$status"\n',
        ]
        replace_file(script, [os.fsencode("\n".join(lines))])
        return script

    def read(self, fd: int) -> bool:
        """Returns whether there was any output."""
        try:
            data = os.read(fd, CHUNK)
        except BlockingIOError:
            return False
        if data:
            self._on_output(*self.pipes[fd], data)
        else:
            del self.pipes[fd]
            os.close(fd)
        return bool(data)

    def _drain(self, number: int | None = None) -> None:
        for fd, (owner, _) in list(self.pipes.items()):
            for _ in range(_READS_TO_EMPTY_A_PIPE):
                if number not in (None, owner) or not self.read(fd):
                    break

    def poll(self) -> None:
        """Reports the ports that have opened and the processes that have ended."""
        if time.monotonic() > self._touched + _TOUCH_SECONDS:
            self._touched = time.monotonic()
            self._reservations.touch()
        for number, port in list(self.awaited_ports.items()):
            if is_listening(port):
                del self.awaited_ports[number]
                self._on_event(Listening(listening=number))
        children.reap()
        if self._to_lower:
            from ..other_people import lower_session

            self._to_lower = {pid for pid in self._to_lower & self._pids if not lower_session(pid)}
        if self.exit_pipe is not None:
            with contextlib.suppress(BlockingIOError):
                for line in os.read(self.exit_pipe, CHUNK).splitlines():
                    number, code = map(int, line.split())
                    self._exited(number, code)

    def _exited(self, number: int, code: int) -> None:
        now = time.monotonic()
        self._drain(number)
        self.awaited_ports.pop(number, None)
        if self.running.pop(number, None):
            self.has_failed |= code != 0
            self._on_event(Exited(exited=number, code=code, at=now))

    def end(self, grace: float) -> None:
        """Processes that have ended by themselves are reported first. The rest get no exit status."""
        self.awaited_ports.clear()
        self.poll()
        # Where orphans come back to us, having no child saves a search through all processes.
        may_have_descendants = children.reap() or not _adopts_orphans()
        self.running.clear()
        if may_have_descendants:
            processes.end_family([os.getpid(), *self._pids], self._mark, grace)
            children.reap()
        self._drain()
        self._pids.clear()

    def reset(self) -> None:
        """After `end`, makes room for the same processes to start again."""
        for fd in [*self.pipes, *([] if self.exit_pipe is None else [self.exit_pipe])]:
            os.close(fd)
        self.pipes.clear()
        self.exit_pipe, self.has_failed = None, False
        remove_tree(self._folder)

    def close(self) -> None:
        remove_tree(self._folder)
        with self._reservations.locked():
            self._entry.remove()


def _named_pipe(path: str) -> int:
    # It is opened for writing too, so that it never reads as ended.
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def _adopts_orphans() -> bool:
    try:
        import ctypes

        adopts = ctypes.c_int()
        ctypes.CDLL(None).prctl(_PR_GET_CHILD_SUBREAPER, ctypes.byref(adopts), 0, 0, 0)
    except (ImportError, OSError, AttributeError):
        return False
    return bool(adopts.value)
