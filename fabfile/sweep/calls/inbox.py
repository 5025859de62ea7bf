"""How the caller's threads give calls to the controller's thread, and take them back."""

import threading
from dataclasses import dataclass, field

from ..mailbox import Event, Mailbox
from .call import Call


class News(Event[None]):
    """The inbox has something. One such event stands for all that comes before it is handled."""


@dataclass(eq=False)
class Withdrawal:
    calls: list[Call]
    everything: bool = False
    """If it is set, the controller fills in `calls`."""
    decided: threading.Event = field(default_factory=threading.Event)
    """It is set once each call is withdrawn, or is known to have started."""


class Inbox:
    def __init__(self) -> None:
        # The garbage collector may close an abandoned `map`, which withdraws calls, while this is held.
        self._lock = threading.RLock()
        self._calls: list[Call] = []
        self._withdrawals: list[Withdrawal] = []
        self._mailbox: Mailbox | None = None
        self._refusal: str | None = None
        self._has_reader = True

    @property
    def is_open(self) -> bool:
        return self._refusal is None

    @property
    def is_over(self) -> bool:
        """Whether every call that there will be has been taken."""
        return self._refusal is not None and not self._calls

    def announce_to(self, mailbox: Mailbox) -> None:
        with self._lock:
            self._mailbox = mailbox
            self._announce()

    def _announce(self) -> None:
        if self._mailbox:
            self._mailbox.post(News())

    def require_open(self) -> None:
        if self._refusal:
            raise RuntimeError(f"cannot schedule new futures {self._refusal}")

    def put(self, call: Call) -> None:
        with self._lock:
            self.require_open()
            self._calls.append(call)
            if len(self._calls) == 1:
                self._announce()

    def withdraw(self, withdrawal: Withdrawal) -> None:
        with self._lock:
            self._withdrawals.append(withdrawal)
            self._announce()
            if not self._has_reader:
                withdrawal.decided.set()

    def take(self) -> tuple[list[Call], list[Withdrawal]]:
        with self._lock:
            taken = self._calls, self._withdrawals
            self._calls, self._withdrawals = [], []
        return taken

    def close(self, when: str, *, has_reader: bool = True) -> None:
        with self._lock:
            self._refusal = self._refusal or when
            self._has_reader = self._has_reader and has_reader
            self._announce()
