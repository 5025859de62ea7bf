"""Answers the controller's requests, one at a time, until its channel closes.

The module that handles a request is imported only when one comes, which keeps the agent's start short.
"""

from __future__ import annotations

import _thread
import os
import select
import signal
import sys
import time
from typing import Any

from ..common import locks
from ..common.errors import RefusedError, StuckError, describe
from ..common.wire import BEAT, CHUNK, Wire, write_all
from ..protocol.node import STALL_FACTOR, VERSION, Hello, NodeSettings
from ..protocol.request import HANDLERS, Envelope, ErrorReply, SuccessReply
from . import programs
from .session import OwnFolders, Session, core_count, memory_size

# ---- Heartbeats, which show the controller that the agent is still at work, and tell it when the agent is stuck
#
# A thread sends the beats, so that long work needs to do nothing about them. A frozen process sends none. A main
# thread that hangs in one system call, as on a dead NFS mount, is noticed because it runs no signal handler.
#
# A beat that cannot be sent shows that the login has closed. The request then ends with EOFError, as those do that
# look for the controller themselves, so that its own cleaning up runs.

STUCK = 201
"""An exit status. It is above 127, so that the login script does not go on to try another Python."""
_BEATS_TO_FINISH = 4
"""A request has this long after its login has closed, so that a short step is not cut in half."""


class _Heartbeats:
    """Owns the agent's channel, and sends the beats. Make it in the main thread."""

    def __init__(self, timeout: float) -> None:
        """The controller gives up after `timeout` seconds of silence."""
        self.wire = Wire(self._read, self._write)
        self.is_expected = False
        """Whether the controller is waiting for a reply."""
        self.is_ending = False
        """Whether the agent is on its way out, and only has to clean up."""
        self._is_abandoned = False
        self._main_thread = _thread.get_ident()
        self._interval = min(1.0, timeout / 6)
        self._most_missed = STALL_FACTOR * timeout / self._interval
        self._missed = 0
        self._waits_for_controller = False
        self._writing = _thread.allocate_lock()
        signal.signal(signal.SIGINT, self._on_probe)
        os.register_at_fork(
            before=self._writing.acquire, after_in_parent=self._on_fork, after_in_child=self._writing.release
        )

    def start(self) -> None:
        _thread.start_new_thread(self._run, ())

    def _on_fork(self) -> None:
        """Stops the beats after a fork, which now writes to the channel: a beat would tear one of its frames."""
        self.is_expected = False
        self._writing.release()

    def _on_probe(self, *_: Any) -> None:
        self._missed = 0
        is_cleaning_up = self.is_ending or sys.exc_info()[0] is not None
        if self._is_abandoned and not is_cleaning_up:
            raise EOFError

    def _read(self) -> bytes:
        self._waits_for_controller = True
        try:
            return os.read(0, CHUNK)
        finally:
            self._waits_for_controller = False

    def _write(self, data: bytes) -> None:
        with self._writing:
            write_all(1, data)

    def _run(self) -> None:
        while True:
            time.sleep(self._interval)
            locks.renew()
            # While the main thread waits for the controller to read, this one waits here.
            with self._writing:
                if not self.is_expected:
                    continue
                try:
                    self._beat()
                except OSError:
                    break
        self._end_the_agent()

    def _end_the_agent(self) -> None:
        for beat in range(_BEATS_TO_FINISH + int(self._most_missed)):
            time.sleep(self._interval)
            locks.renew()
            if beat >= _BEATS_TO_FINISH:
                self._is_abandoned = True
                signal.pthread_kill(self._main_thread, signal.SIGINT)  # which also ends a call that waits
        os._exit(STUCK)

    def _beat(self) -> None:
        # Beats are counted instead of seconds, so that a process which was stopped can carry on.
        self._missed = 0 if self._waits_for_controller else self._missed + 1
        if self._missed > self._most_missed:
            seconds = self._most_missed * self._interval
            cause = f"its agent made no progress for {seconds:.0f} s. A file system there may be hung."
            try:
                Wire(bytes, lambda data: write_all(1, data)).send(ErrorReply(error=cause, stuck=True))
            finally:
                os._exit(STUCK)
        # This only queues the handler. A real signal would interrupt system calls.
        _thread.interrupt_main()
        write_all(1, BEAT)


# ---- Requests

CRASHED = 200
"""An exit status. It is above 127, so that the login script does not go on to try another Python."""


def serve(node: NodeSettings) -> None:
    status, session, heartbeat = CRASHED, None, None
    try:
        heartbeat = _Heartbeats(node["timeout"])
        wire = heartbeat.wire
        session = Session(wire, node)
        heartbeat.start()  # only now, since `Session` sets variables, which is unsafe beside a thread
        if session.environment_place:
            from .deploy.environment_store import resume_current

            resume_current(session)
        wire.send(_hello(session))
        heartbeat.is_expected = True  # the first request may be on its way
        own_folders = OwnFolders(session)
        own_folders.close_those_that_exist()
        _settle_in(session)
        heartbeat.is_expected = False
        while True:
            _await_request(session)
            request = wire.receive()
            # Bytes here are the rest of a stream whose operation has failed already.
            if not isinstance(request, bytes):
                heartbeat.is_expected = True
                try:
                    answer = _answer(session, request)
                finally:
                    own_folders.close_those_that_exist()
                heartbeat.is_expected = False
                wire.send(answer)
    except (EOFError, BrokenPipeError):
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        try:
            if heartbeat:
                heartbeat.is_ending = True
            for undo in list(session.on_exit) if session else ():
                undo()
            locks.leave()
            sys.stderr.flush()
        finally:
            os._exit(status)


def _await_request(session: Session) -> None:
    """Sends a beat now and then, since TCP gives up on a cut link in a quarter of an hour only if data is under way.

    Otherwise the login of a laptop that has gone to sleep keeps the slots that it has reserved for hours.
    """
    while not (
        session.wire.has_frame() or select.select([0], [], [], session.idle_limit or session.timeout)[0]
    ):
        if session.idle_limit:
            raise EOFError
        write_all(1, BEAT)


def _hello(session: Session) -> Hello:
    return Hello(
        version=VERSION,
        python=session.python,
        workdir=session.workdir,
        cores=core_count(),
        memory=memory_size(),
        has_python=session.python in (sys.executable, os.path.basename(sys.executable)),
    )


def _settle_in(session: Session) -> None:
    """The rest of the agent's start, which comes after the hello so as not to delay it."""
    locks.timeout = session.timeout
    if sys.platform == "darwin":
        from ..common.processes import keep_awake

        keep_awake()
    programs.hold()
    programs.prune()


def _answer(session: Session, request: Envelope) -> SuccessReply | ErrorReply:
    __import__(f"{__package__}.{request['op'].rpartition('.')[0]}")  # which registers its handlers
    try:
        return SuccessReply(reply=HANDLERS[request["op"]](session, **request["args"]))
    except BrokenPipeError:
        raise
    except (OSError, RefusedError) as error:
        return ErrorReply(error=describe(error), stuck=isinstance(error, StuckError))
