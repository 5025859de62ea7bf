"""Lets another thread use a node's login, between two of the node's own exchanges."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ....errors import NodeError, UnreachableError
from ....transport.agent_client import AgentClient

T = TypeVar("T")

_NO_LOGIN = "the controller has no login there"


class Errands:
    def __init__(self) -> None:
        self._waiting: list[tuple[Callable[[AgentClient], Any], queue.SimpleQueue[Any]]] = []
        self._is_open = False
        self._lock = threading.Lock()

    def submit(self, work: Callable[[AgentClient], T]) -> queue.SimpleQueue[T | NodeError]:
        """The queue gets what `work` returns, or why it failed."""
        outcome: queue.SimpleQueue[T | NodeError] = queue.SimpleQueue()
        with self._lock:
            if self._is_open:
                self._waiting.append((work, outcome))
            else:
                outcome.put(UnreachableError(_NO_LOGIN))
        return outcome

    def open(self) -> None:
        self._is_open = True

    def run(self, agent: AgentClient) -> None:
        while self._waiting:
            work, outcome = self._waiting[0]
            try:
                outcome.put(work(agent))
            except UnreachableError:
                raise
            except NodeError as error:
                outcome.put(error)
            self._waiting.pop(0)

    def close(self) -> None:
        with self._lock:
            self._is_open = False
            while self._waiting:
                self._waiting.pop()[1].put(UnreachableError(_NO_LOGIN))
