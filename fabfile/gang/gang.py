"""Processes on several nodes that start together and die together.

with SessionPool(nodes, inventory.ssh, sync) as sessions:
    port = free_port(sessions, "a", 50600)
    with Gang(sessions, ["a", "b"], on_line=show, timeout=600) as gang:
        gang.start([Process("a", "server", None, serve, ready=port, service=True)])
        if gang.wait_ready():
            gang.start([Process("b", "worker", 0, work)])
        gang.wait()
    print(gang.failure)
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

from ..common.processes import GRACE
from ..transport.sessions import SessionPool
from .failure import Failure, exit_failure, first_cause
from .link import Link
from .process import STDERR, STDOUT, Process, Progress

OnLine = Callable[[Process, int, str], None]
"""Gets the process, STDOUT or STDERR, and a line without its end. One call at a time, from any thread."""

_SUSPECT_SECONDS = 2
"""How long a failure that blames a peer waits for that peer's own."""


class Gang:
    """Leaving the `with` block ends every process, and returns once they have gone."""

    def __init__(
        self,
        sessions: SessionPool,
        aliases: Iterable[str],
        *,
        on_line: OnLine | None = None,
        timeout: float | None = None,
        record: str | None = None,
        grace: float = GRACE,
    ) -> None:
        """With `record`, a run's id, the nodes keep logs and exit statuses for GangHandle."""
        self.progress: dict[Process, Progress] = {}
        self._sessions = sessions
        self._aliases = list(dict.fromkeys(aliases))
        self._on_line = on_line
        self._timeout = timeout
        self._arguments = {"silence": sessions.silence, "grace": grace, "record": record}
        self._deadline = math.inf
        self._numbered: list[Progress] = []
        self._links: dict[str, Link] = {}
        self._failures: list[Failure] = []
        self._ended_at = math.inf
        self._fault: Exception | None = None
        self._changed = threading.Condition()
        self._printing = threading.Lock()

    def __enter__(self) -> Gang:
        """Logs in where needed. A node that cannot be reached is the gang's failure, and nothing starts."""
        for alias, reason in self._sessions.log_in(self._aliases).items():
            self._fail(Failure("lost", f"{alias}: {reason}", time.monotonic(), alias))
        self._deadline = time.monotonic() + (self._timeout or math.inf)
        try:
            for alias in () if self._failures else self._aliases:
                agent = self._sessions.agents[alias]
                self._links[alias] = Link(agent, self._arguments, self._on_frame, self._on_change)
            self._wait_for(lambda: all(link.is_up for link in self._links.values()))
        except BaseException:
            self.end()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.end()

    @property
    def failure(self) -> Failure | None:
        """The first one. It is final once the gang has ended."""
        with self._changed:
            return first_cause(self._failures)

    def start(self, processes: Iterable[Process]) -> None:
        """Returns at once. Does nothing once the gang has failed. `on_line` may call it."""
        by_node: dict[str, list[dict[str, Any]]] = {}
        with self._changed:
            if self._failures or self._ended_at < math.inf:
                return
            for process in processes:
                by_node.setdefault(process.node, []).append(process.for_node(len(self._numbered)))
                self.progress[process] = Progress(process)
                self._numbered.append(self.progress[process])
            for alias, specs in by_node.items():
                self._links[alias].send({"start": specs})

    def wait_ready(self) -> bool:
        """Until all processes so far have started and are ready. False if the gang fails first."""
        return self._wait_for(lambda: all(each.ready for each in self._numbered))

    def wait(self, only: Iterable[Process] | None = None, patience: float = math.inf) -> bool:
        """Until these, or all but the services, have ended well. False on a failure, or after `patience`."""
        chosen = None if only is None else set(only)

        def is_awaited(process: Process) -> bool:
            return not process.service if chosen is None else process in chosen

        return self._wait_for(
            lambda: all(each.exit_code == 0 for each in self._numbered if is_awaited(each.process)), patience
        )

    def cancel(self) -> None:
        """From any thread, at any time: the thread that waits returns, with a failure of kind `cancelled`."""
        self._fail(Failure("cancelled", "it was cancelled", time.monotonic()))

    def release(self, lifeline: tuple[str, int] | None = None) -> None:
        """Lets the processes go on without us. Given an address and a free port of the first node, they
        still end together; otherwise each runs to its own end."""
        links = list(self._links.values())
        token = os.urandom(16).hex()
        for group, guests in ((links[:1], len(links) - 1), (links[1:], None)):
            terms = lifeline and {
                "address": lifeline[0],
                "port": lifeline[1],
                "token": token,
                "guests": guests,
            }
            self._part(group, {"release": terms})

    def end(self) -> None:
        with self._changed:
            self._ended_at = min(self._ended_at, time.monotonic())
        self._part(list(self._links.values()), {"end": True})
        for progress in self._numbered:
            self._flush(progress)

    def _part(self, links: list[Link], order: dict[str, Any]) -> None:
        for link in links:
            link.send(order)
        try:
            with self._changed:
                self._changed.wait_for(lambda: all(link.is_closed for link in links))
        finally:
            for link in links:
                if link.error or not link.is_closed:
                    self._sessions.drop(link.alias, 0)
                self._links.pop(link.alias, None)

    def _wait_for(self, condition: Callable[[], bool], patience: float = math.inf) -> bool:
        give_up = time.monotonic() + patience
        with self._changed:
            while True:
                if self._fault:
                    raise self._fault
                now, failure = time.monotonic(), self.failure
                if failure:
                    until = failure.at + _SUSPECT_SECONDS if failure.blames_a_peer else now
                    if now >= until or all(each.exit_code is not None for each in self._numbered):
                        return False
                elif condition():
                    return True
                elif now >= self._deadline:
                    self._fail(Failure("timeout", f"it timed out after {self._timeout:g} s", now))
                    continue
                elif now >= give_up:
                    return False
                else:
                    until = min(give_up, self._deadline)
                self._changed.wait(min(until - now, 3600))

    def _fail(self, failure: Failure) -> None:
        with self._changed:
            # What fails after we began to end the gang has died of that.
            if failure.at < self._ended_at and (self._failures or self._ended_at == math.inf):
                self._failures.append(failure)
            self._changed.notify_all()

    def _on_change(self, link: Link) -> None:
        if link.error:
            self._fail(Failure("lost", f"{link.alias}: {link.error}", link.heard_at, link.alias))
        with self._changed:
            self._changed.notify_all()

    def _on_frame(self, link: Link, frame: Any) -> None:
        if isinstance(frame, bytes):
            progress = self._numbered[int.from_bytes(frame[:4], "big")]
            was_ready = progress.ready
            self._show(progress, frame[4], frame[5:])
            if progress.ready == was_ready:
                return
        elif "started" in frame:
            progress = self._numbered[frame["started"]]
            progress.script = frame["script"]
            progress.ready |= progress.process.ready is None
        elif "ready" in frame:
            self._numbered[frame["ready"]].ready = True
        elif "stopped" in frame:
            at = link.local_time(frame["stopped"])
            self._fail(Failure("cancelled", f"it was stopped on {link.alias}", at, link.alias))
        else:
            self._on_exit(self._numbered[frame["exited"]], frame["code"], link.local_time(frame["at"]))
        with self._changed:
            self._changed.notify_all()

    def _on_exit(self, progress: Progress, code: int, at: float) -> None:
        self._flush(progress)
        with self._changed:
            progress.exit_code, progress.exited_at = code, at
            ready = progress.process.ready
            if code:
                self._fail(exit_failure(progress))
            elif ready is not None and not progress.ready:
                sign = f"listened on port {ready}" if isinstance(ready, int) else f"printed '{ready.pattern}'"
                self._fail(exit_failure(progress, f"ended before it {sign}"))

    def _flush(self, progress: Progress) -> None:
        for stream in (STDOUT, STDERR):
            self._show(progress, stream, b"")

    def _show(self, progress: Progress, stream: int, data: bytes) -> None:
        with self._printing:
            lines = progress.take(stream, data)
            try:
                for line in lines if self._on_line and not self._fault else ():
                    self._on_line(progress.process, stream, line)  # type: ignore[misc]
            except Exception as fault:  # such as a closed pipe: the thread that waits raises it
                with self._changed:
                    self._fault = fault
                    self._changed.notify_all()
