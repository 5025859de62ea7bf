"""A gang's keeper on this node: a fork of the agent, which takes over its channel until the gang ends.

The keeper ends the gang when told to, when the channel closes, and when it goes silent. A gang that is
released goes on without the channel. If the keeper is killed, the agent ends the gang; if both are, the
next look at the ledger does.
"""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import sys
import time
from collections.abc import Iterable
from typing import Any

from ...common import processes
from ...common.errors import RefusedError, describe
from ...common.wire import CHUNK, Wire, write_all
from ..reservations import Reservations
from ..session import Session
from .local_processes import LocalProcesses
from .peer_monitor import PeerMonitor
from .record import Record

_MAX_UNSENT = 2**20
"""Past this, output waits in its pipes: a slow reader slows the gang, and fills no memory."""
_PORT_PAUSE = 0.004 if processes.HAS_PROC else 0.05
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def keep(session: Session, silence: float, grace: float, record: str | None) -> None:
    with contextlib.suppress(ImportError):
        import ctypes  # noqa: F401  (once here, and not again in every fork)
    mark = processes.new_mark()
    readable, writable = os.pipe()
    keeper = os.fork()
    if not keeper:
        try:
            os.close(readable)
            os.setsid()
            GangSupervisor(session, mark, grace, record).run(silence, writable)
        except (OSError, RefusedError) as error:
            print(describe(error) if isinstance(error, OSError) else error, file=sys.stderr)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(0)
    os.close(writable)
    parting = os.read(readable, 1)
    os.close(readable)
    os.set_blocking(1, True)
    if parting != b"r" and os.WIFSIGNALED(os.waitpid(keeper, 0)[1]):
        print("the process that kept the gang there was killed", file=sys.stderr)
    if not parting:
        Reservations(session.alias).reap()
        raise EOFError  # the channel may hold half a frame


class GangSupervisor:
    def __init__(self, session: Session, mark: str, grace: float, record: str | None) -> None:
        self._grace = grace
        self._stop_asked = False
        self._failed = False
        self._attached = True
        self._unsent = bytearray()
        self._incoming = session.wire
        self._outgoing = Wire(bytes, self._unsent.extend)
        self._wake = processes.wake_on(signal.SIGTERM, signal.SIGINT, signal.SIGHUP, handler=self._on_signal)
        self._record = Record(session, record) if record else None
        self._crew = LocalProcesses(session, mark, self._on_event, self._on_output)

    def run(self, silence: float, to_agent: int) -> None:
        try:
            try:
                order = self._attend(silence)
                if "release" in order:
                    lifeline = PeerMonitor(**order["release"]) if order["release"] else None
                    self._part(to_agent, b"r")
                    self._go_on_alone(lifeline)
            finally:
                self._crew.end(self._grace)
                if self._record:
                    self._record.finish(self._stop_asked)
                self._crew.close()
            if self._attached:
                self._part(to_agent, b"e")
        except (EOFError, BrokenPipeError, ConnectionResetError):
            pass

    def _attend(self, silence: float) -> dict[str, Any]:
        """Follows the controller's orders, and returns its last."""
        os.set_blocking(1, False)
        self._on_event({"beat": time.monotonic()})
        heard = time.monotonic()
        told_of_stop = False
        while True:
            if 0 in self._wait([0], heard + silence - time.monotonic()):
                with contextlib.suppress(BlockingIOError):
                    self._incoming.fill()
                heard = time.monotonic()
            elif time.monotonic() > heard + silence:
                raise EOFError
            while self._incoming.has_frame():
                order: dict[str, Any] = self._incoming.receive()
                if "beat" in order:
                    self._on_event({"beat": time.monotonic()})
                elif "start" not in order:
                    return order
                else:
                    if self._record:
                        self._record.add(order["start"])
                    self._crew.start(order["start"])
            if self._stop_asked and not told_of_stop:
                self._on_event({"stopped": time.monotonic()})
                told_of_stop = True
                self._send_some()
                self._crew.end(self._grace)

    def _part(self, to_agent: int, how: bytes) -> None:
        """Hands the channel back."""
        os.set_blocking(1, True)
        write_all(1, bytes(self._unsent))
        self._unsent.clear()
        self._attached = False
        nowhere = os.open(os.devnull, os.O_RDWR)
        for fd in (0, 1, 2):
            os.dup2(nowhere, fd)
        os.write(to_agent, how)

    def _go_on_alone(self, lifeline: PeerMonitor | None) -> None:
        """With a lifeline, a failure on any node ends the gang. Without, each process runs to its own end."""
        try:
            while not self._stop_asked:
                done = all(spec["service"] for spec in self._crew.running.values())
                if (self._failed or lifeline.is_over(done)) if lifeline else done:
                    break
                readable = self._wait(lifeline.files() if lifeline else (), 5)
                if lifeline:
                    lifeline.hear(readable)
        finally:
            if lifeline:
                lifeline.close()
        give_up = time.monotonic() + (self._grace if lifeline and lifeline.all_done else 0)
        while self._crew.running and not self._stop_asked and time.monotonic() < give_up:
            self._wait((), give_up - time.monotonic())  # services may be about to end by themselves

    def _wait(self, files: Iterable[int], timeout: float) -> set[int]:
        """Tends the processes once. Returns the files that can be read."""
        crew = self._crew
        watched = [self._wake, *files, *(crew.pipes if len(self._unsent) < _MAX_UNSENT else ())]
        with _Selector() as selector:
            for fd in watched if crew.exit_pipe is None else [*watched, crew.exit_pipe]:
                selector.register(fd, selectors.EVENT_READ)
            if self._unsent:
                selector.register(1, selectors.EVENT_WRITE)
            events = selector.select(min(timeout, _PORT_PAUSE) if crew.awaited_ports else timeout)
        ready = {key.fd for key, _ in events}
        if self._wake in ready:
            os.read(self._wake, CHUNK)
        crew.look()
        for fd in ready & crew.pipes.keys():
            crew.read(fd)
        self._send_some()
        return ready

    def _send_some(self) -> None:
        # Never blocks: a write into a cut link would keep us from noticing the silence.
        if self._unsent:
            with contextlib.suppress(BlockingIOError):
                del self._unsent[: os.write(1, self._unsent)]

    def _on_signal(self, *_: Any) -> None:
        self._stop_asked = True

    def _on_event(self, event: dict[str, Any]) -> None:
        if "exited" in event:
            self._failed |= event["code"] != 0
            if self._record:
                self._record.note_exit(event["exited"], event["code"])
        if self._attached:
            self._outgoing.send(event)

    def _on_output(self, number: int, stream: int, data: bytes) -> None:
        if self._record:
            self._record.log(number, data)
        if self._attached:
            self._outgoing.send_bytes(number.to_bytes(4, "big") + bytes([stream]) + data)
