"""Fabric's Group, with a bound on its threads."""

import io
import os
import threading
from collections.abc import Callable, Iterable
from typing import IO, Any, TypeVar, cast

import fabric
from fabric.exceptions import GroupException
from invoke.config import Config

from ..common.limits import allow_more_files
from ..debug import start_thread
from ..errors import NodeError
from ..inventory.inventory import SshSettings
from ..inventory.node import Node
from . import ssh
from .channel import closing_on_interrupt
from .connection import NodeConnection

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 256


class NodeGroup(fabric.Group):  # type: ignore[misc]
    """Works on its nodes at once, as Fabric's ThreadingGroup does. Beyond Fabric's names, `each` is public."""

    def __init__(
        self,
        nodes: Iterable[Node] = (),
        settings: SshSettings | None = None,
        config: Config | None = None,
    ) -> None:
        super().__init__()
        self.extend(NodeConnection(node, settings or SshSettings(), config) for node in nodes)

    def each(self, work: Callable[[NodeConnection], R]) -> dict[str, R | NodeError]:
        """Does `work` on all nodes at once. By alias, what it returned or how that node failed."""
        with closing_on_interrupt():
            return self._each(work)

    def _each(self, work: Callable[[NodeConnection], R]) -> dict[str, R | NodeError]:
        """As `each`, but Ctrl-C leaves open what `work` has opened."""
        # Any dead nodes are among those without a login, so their timeouts run while the others answer.
        warm = ssh.logged_in([connection.node for connection in self], self[0].settings) if self else set()
        in_turn = sorted(self, key=lambda connection: connection.node.alias in warm)
        outcomes = {connection.node.alias: outcome for connection, outcome in in_parallel(in_turn, work)}
        return {connection.node.alias: outcomes[connection.node.alias] for connection in self}

    def run(self, command: str, **kwargs: Any) -> fabric.GroupResult:
        return self._command("run", command, kwargs)

    def sudo(self, command: str, **kwargs: Any) -> fabric.GroupResult:
        return self._command("sudo", command, kwargs)

    def put(self, local: Any, *args: Any, **kwargs: Any) -> fabric.GroupResult:
        if not hasattr(local, "read"):
            return self._do("put", local, *args, **kwargs)
        position = local.tell()
        local.seek(0)
        copy = _copier(local)
        local.seek(position)
        return self._gather(lambda connection: connection.put(copy(), *args, **kwargs))

    def _command(self, method: str, command: str, kwargs: dict[str, Any]) -> fabric.GroupResult:
        # Nodes that shared a stream would each get a part of it.
        copy = _copier(kwargs["in_stream"]) if kwargs.get("in_stream") else lambda: False
        return self._gather(lambda each: getattr(each, method)(command, **kwargs | {"in_stream": copy()}))

    def _do(self, method: str, *args: Any, **kwargs: Any) -> fabric.GroupResult:
        return self._gather(lambda connection: getattr(connection, method)(*args, **kwargs))

    def _gather(self, call: Callable[[NodeConnection], object]) -> fabric.GroupResult:
        def attempt(connection: NodeConnection) -> object:
            try:
                return call(connection)
            except Exception as error:
                return error

        outcomes = self.each(attempt)
        result = fabric.GroupResult({connection: outcomes[connection.node.alias] for connection in self})
        if result.failed:
            raise GroupException(result)
        return result


def _copier(stream: IO[Any]) -> Callable[[], IO[Any]]:
    """Reads the rest of a stream, and returns a maker of streams with that content and name."""
    content, name = stream.read(), getattr(stream, "name", None)

    def copy() -> IO[Any]:
        twin: Any = io.StringIO(content, newline="") if isinstance(content, str) else io.BytesIO(content)
        twin.name = os.path.basename(name) if isinstance(name, str) else None
        return cast(IO[Any], twin)

    return copy


def in_parallel(items: Iterable[T], work: Callable[[T], R]) -> list[tuple[T, R | NodeError]]:
    """Daemon threads, unlike an executor's, let Ctrl-C through while a node hangs."""
    items = list(items)
    if len(items) > 32:
        allow_more_files()  # a channel holds three
    waiting = iter(enumerate(items))
    taking = threading.Lock()
    outcomes: dict[int, R | NodeError] = {}
    faults: list[BaseException] = []

    def serve() -> None:
        while not faults:
            with taking:
                taken = next(waiting, None)
            if taken is None:
                return
            try:
                outcomes[taken[0]] = work(taken[1])
            except NodeError as error:
                outcomes[taken[0]] = error
            except BaseException as error:
                faults.append(error)

    try:
        for thread in [start_thread(serve) for _ in items[:MAX_THREADS]]:
            thread.join()
    except KeyboardInterrupt as interrupt:
        faults.append(interrupt)
        raise
    if faults:
        raise faults[0]
    return [(item, outcomes[position]) for position, item in enumerate(items)]


def failures(outcomes: dict[str, R | NodeError]) -> dict[str, str]:
    return {alias: str(outcome) for alias, outcome in outcomes.items() if isinstance(outcome, NodeError)}


def successes(outcomes: dict[str, R | NodeError]) -> dict[str, R]:
    return {alias: outcome for alias, outcome in outcomes.items() if not isinstance(outcome, NodeError)}
