"""How many logins run at a time, and in which order."""

import collections
import threading
import time

from .channel import Channel


class FifoSemaphore:
    """First come, first served. A Semaphore sends a waiter to the back if a newcomer is quicker than it."""

    def __init__(self, count: int) -> None:
        self._free = count
        self._waiting: collections.deque[threading.Event] = collections.deque()
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            turn = threading.Event()
            self._waiting.append(turn)
        try:
            turn.wait()
        except KeyboardInterrupt:
            with self._lock:
                if turn.is_set():
                    self.__exit__()
                else:
                    self._waiting.remove(turn)
            raise

    def __exit__(self, *_: object) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().set()
            else:
                self._free += 1


class LoginGate:
    """Lets a few logins run at a time, since each costs a key exchange, but does not wait for dead nodes."""

    WIDTH = 16

    def __init__(self) -> None:
        self._slots = FifoSemaphore(self.WIDTH)
        self._usual_seconds = 0.25

    def start(
        self, argv: list[str], script: bytes, connect_timeout: float, terminal: bool = False
    ) -> tuple[Channel, float]:
        """Starts `argv` and sends it `script`. Returns the channel, and the time when it began."""
        with self._slots:
            began = time.monotonic()
            channel = Channel(argv, terminal=terminal)
            try:
                channel.write(script)
                channel.wait_for_data(max(0.25, min(2 * self._usual_seconds, connect_timeout / 4)))
            except BaseException:
                channel.close(0)
                raise
        return channel, began

    def note_login(self, began: float) -> None:
        """After slow logins the gate waits longer, or they would pile up until live nodes timed out."""
        self._usual_seconds = 0.8 * self._usual_seconds + 0.2 * (time.monotonic() - began)
