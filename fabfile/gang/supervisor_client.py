"""The controller's end of the channel to a gang's supervisor on one node."""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable

from ..debug import start_thread
from ..errors import NodeError
from ..protocol.gang.supervisor import Event, Order, Ping, Supervise
from ..transport.agent_client import AgentClient

_HEARTBEATS_KEPT = 30


class SupervisorClient:
    """`on_frame` and `on_change` are called from the client's own thread."""

    def __init__(
        self,
        agent: AgentClient,
        request: Supervise,
        on_frame: Callable[[SupervisorClient, Event | bytes], None],
        on_change: Callable[[SupervisorClient], None],
    ) -> None:
        self.alias = agent.node.alias
        self.is_up = False
        self.is_closed = False
        self.error: str | None = None
        self.heard_at = time.monotonic()
        self._agent = agent
        self._request = request
        self._on_frame = on_frame
        self._on_change = on_change
        self._offsets: deque[float] = deque(maxlen=_HEARTBEATS_KEPT)
        self._orders: deque[Order] = deque()
        self._has_orders = threading.Event()
        start_thread(self._read)

    def send(self, order: Order) -> None:
        """Returns at once. Nothing is sent after `end` or `release`, since the supervisor has left by then."""
        self._orders.append(order)
        self._has_orders.set()

    def local_time(self, node_time: float) -> float:
        """The heartbeat that travelled fastest tells best how the two clocks differ."""
        return node_time + min(self._offsets)

    def _write(self) -> None:
        # This has its own thread, so that the pings go on while a pager holds up the output.
        while not self.is_closed:
            if not self._has_orders.wait(min(1, self._request.silence / 6)):
                self._orders.append(Ping(ping=True))
            self._has_orders.clear()
            while self._orders:
                order = self._orders.popleft()
                self._agent.wire.send(order)
                if "end" in order or "release" in order:
                    return

    def _read(self) -> None:
        try:
            self._agent.stream(self._request, self._receive, timeout=self._request.silence + 5)
        except NodeError as error:
            self.error = str(error)
        finally:
            self.is_closed = True
            self._on_change(self)

    def _receive(self, frame: Event | bytes) -> None:
        self.heard_at = time.monotonic()
        if isinstance(frame, bytes) or "heartbeat" not in frame:
            self._on_frame(self, frame)
            return
        self._offsets.append(self.heard_at - frame["heartbeat"])
        if not self.is_up:
            # Orders wait until now, because the agent must not read any of them before it forks.
            start_thread(self._write)
            self.is_up = True
            self._on_change(self)
