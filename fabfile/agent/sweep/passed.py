"""Brings the values of `pass_env` to pools, without a file.

A new pool inherits them. One that runs already is sent a signal, and reads them from a socket of the agent's.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import time
from collections.abc import Iterable

from ...common import processes
from ...common.errors import RefusedError, StuckError
from ...common.files import remove_file
from ...protocol.journal import RoundSettings
from ...protocol.request import handles
from ...protocol.sweep import VARIABLE, PassValues, names_in
from ..reservations import Reservations
from ..session import Session

_SIGNAL = signal.SIGURG
"""Tells a pool to fetch the values. One that is still starting ignores this signal."""


def passed_values() -> dict[str, str]:
    values: dict[str, str] = json.loads(os.environ.get(VARIABLE, "{}"))
    return values


def _socket_path(reservations: Reservations, pool: int) -> str:
    """The socket from which a pool fetches the values, in a folder that only this user can enter."""
    return os.path.join(os.path.dirname(reservations.folder), f"values-{pool}")


def missing_values(names: Iterable[str]) -> list[str]:
    return sorted(set(names) - passed_values().keys())


def require_values(settings: RoundSettings) -> None:
    """Refuses to go on if a value that the round needs is missing. Call it before starting a pool."""
    if missing := missing_values(names_in(settings["configs"])):
        raise RefusedError(f"its cells wait for {', '.join(missing)}. Export that here, and run watch again.")


def accept_values(reservations: Reservations) -> None:
    """From now on a controller can hand values to this pool, or to this peer."""
    # Not in the handler, which may interrupt that very import. `socket` itself would slow every pool's start.
    from _socket import AF_UNIX, socket

    def fetch(*_: object) -> None:
        with contextlib.suppress(OSError, ValueError), contextlib.closing(socket(AF_UNIX)) as link:
            link.settimeout(5)
            link.connect(_socket_path(reservations, os.getpid()))
            news = json.loads(b"".join(iter(lambda: link.recv(2**16), b"")))
            os.environ[VARIABLE] = json.dumps(passed_values() | news)

    signal.signal(_SIGNAL, fetch)


@handles(PassValues)
def pass_values(session: Session, values: dict[str, str]) -> None:
    os.environ[VARIABLE] = json.dumps(values)
    if not (queue := session.kept.get("queue")):
        return
    from .peer_files import peer_process

    pools = (pool for pool in queue.pools if "version" in pool)  # the signal would kill one of release 0.1
    for taker in filter(None, [*(pool["owner"] for pool in pools), peer_process(queue.journal.folder)]):
        _hand_over(taker, _socket_path(queue.reservations, taker[0]), session.timeout)


def _hand_over(pool: processes.Identity, path: str, timeout: float) -> None:
    import socket

    deadline = time.monotonic() + timeout
    remove_file(path)
    with socket.socket(socket.AF_UNIX) as listener, contextlib.ExitStack() as cleanup:
        listener.bind(path)
        cleanup.callback(remove_file, path)
        listener.listen()
        listener.settimeout(0.2)
        while processes.is_alive(pool):
            if time.monotonic() > deadline:
                raise StuckError(f"its process {pool[0]} does not take the values of pass_env")
            processes.send([pool[0]], _SIGNAL)
            with contextlib.suppress(socket.timeout, ConnectionError), listener.accept()[0] as link:
                link.sendall(os.environ[VARIABLE].encode())
                return
