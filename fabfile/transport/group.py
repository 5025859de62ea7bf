"""Fabric's Group, with a bound on its threads."""

import contextlib
import resource
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import fabric

from ..errors import NodeError
from ..inventory.inventory import SshSettings
from ..inventory.node import Node
from . import ssh
from .connection import NodeConnection

T = TypeVar("T")
R = TypeVar("R")

MAX_THREADS = 256
_FILES_WANTED = 16384


class NodeGroup(fabric.Group):  # type: ignore[misc]
    def __init__(self, nodes: Iterable[Node] = (), settings: SshSettings | None = None) -> None:
        super().__init__()
        self._settings = settings or SshSettings()
        self.extend(NodeConnection(node, self._settings) for node in nodes)
        if len(self) > 32:
            allow_more_files()

    def each(self, work: Callable[[NodeConnection], R]) -> dict[str, R | NodeError]:
        """Does `work` on all nodes at once. By alias, what it returned or how that node failed."""
        # Any dead nodes are among those without a login, so their timeouts run while the others answer.
        warm = ssh.logged_in([connection.node for connection in self], self._settings)
        in_turn = sorted(self, key=lambda connection: connection.node.alias in warm)
        outcomes = {connection.node.alias: outcome for connection, outcome in in_parallel(in_turn, work)}
        return {connection.node.alias: outcomes[connection.node.alias] for connection in self}

    def _do(self, method: str, *args: Any, **kwargs: Any) -> fabric.GroupResult:
        return fabric.GroupResult(in_parallel(self, lambda each: getattr(each, method)(*args, **kwargs)))


def in_parallel(items: Iterable[T], work: Callable[[T], R]) -> list[tuple[T, R | NodeError]]:
    """Daemon threads, unlike an executor's, let Ctrl-C through while a node hangs."""
    items = list(items)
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

    threads = [threading.Thread(target=serve, daemon=True) for _ in items[:MAX_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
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


def allow_more_files() -> None:
    """A channel holds three files, and macOS starts a process with room for 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (_FILES_WANTED, 10240, hard):
        if soft < wanted:
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return
