"""The controller's end of the channel to a gang's keeper on one node."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from ..errors import NodeError
from ..transport.agent_client import AgentClient

_BEATS_KEPT = 30


class Link:
    """`on_frame` and `on_change` are called from the link's own thread."""

    def __init__(
        self,
        agent: AgentClient,
        arguments: dict[str, Any],
        on_frame: Callable[[Link, Any], None],
        on_change: Callable[[Link], None],
    ) -> None:
        self.alias = agent.node.alias
        self.is_up = False
        self.is_closed = False
        self.error: str | None = None
        self.heard_at = time.monotonic()
        self._agent = agent
        self._silence: float = arguments["silence"]
        self._on_frame = on_frame
        self._on_change = on_change
        self._offsets: deque[float] = deque(maxlen=_BEATS_KEPT)
        self._orders: deque[dict[str, Any]] = deque()
        self._has_orders = threading.Event()
        threading.Thread(target=self._read, args=[arguments], daemon=True).start()

    def send(self, order: dict[str, Any]) -> None:
        """Returns at once. Nothing is sent after `end` or `release`, since the keeper has left by then."""
        self._orders.append(order)
        self._has_orders.set()

    def local_time(self, node_time: float) -> float:
        """The beat that travelled fastest tells best how the two clocks differ."""
        return node_time + min(self._offsets)

    def _write(self) -> None:
        # A thread of its own, so that the beats go on while a pager holds up the output.
        while not self.is_closed:
            if not self._has_orders.wait(min(1, self._silence / 6)):
                self._orders.append({"beat": True})
            self._has_orders.clear()
            while self._orders:
                order = self._orders.popleft()
                self._agent.wire.send(order)
                if "end" in order or "release" in order:
                    return

    def _read(self, arguments: dict[str, Any]) -> None:
        try:
            self._agent.untyped_stream(
                "gang.supervisor.keep", arguments, on_frame=self._receive, timeout=self._silence + 5
            )
        except NodeError as error:
            self.error = str(error)
        finally:
            self.is_closed = True
            self._on_change(self)

    def _receive(self, frame: Any) -> None:
        self.heard_at = time.monotonic()
        if isinstance(frame, bytes) or "beat" not in frame:
            self._on_frame(self, frame)
            return
        self._offsets.append(self.heard_at - frame["beat"])
        if not self.is_up:
            # Only now: the agent must not have read any of it before it forked.
            threading.Thread(target=self._write, daemon=True).start()
            self.is_up = True
            self._on_change(self)
