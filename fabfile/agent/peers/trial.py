"""Tries which other nodes this one reaches, and by which routes, while the agent goes on with other requests."""

from __future__ import annotations

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from ...protocol.peers import (
    BeginLinkTrial,
    CloseTrialListener,
    Endpoint,
    GetLinkTrial,
    LinkSettings,
    OpenTrialListener,
    Route,
    TrialResult,
)
from ...protocol.request import handles
from ..session import Session
from .dialer import Dialer, LinkError
from .listener import Listener

_AT_ONCE = 64
_WAIT_SECONDS = 0.05


class _RouteTrial(threading.Thread):
    def __init__(self, settings: LinkSettings, targets: dict[str, list[Route]]) -> None:
        super().__init__(daemon=True)
        self._dialer = Dialer(settings)
        self._targets = targets
        self.results = {alias: TrialResult(working=[], errors=[]) for alias in targets}

    def run(self) -> None:
        with ThreadPoolExecutor(_AT_ONCE) as threads:
            for is_ssh in (False, True):
                tries = [
                    (alias, position, route)
                    for alias, routes in self._targets.items()
                    for position, route in enumerate(routes)
                    if (route[0] == "ssh") == is_ssh and not self.results[alias]["working"]
                ]
                errors = threads.map(self._try, [route for _, _, route in tries])
                for (alias, position, _), error in zip(tries, errors):
                    if error:
                        self.results[alias]["errors"].append(error)
                    else:
                        self.results[alias]["working"].append(position)
        self.close()

    def _try(self, route: Route) -> str | None:
        try:
            self._dialer.dial(route).close()
        except LinkError as error:
            return str(error)
        return None

    def close(self) -> None:
        self._dialer.close()


@handles(OpenTrialListener)
def open_listener(session: Session, settings: LinkSettings) -> Endpoint:
    listener = session.kept["trial listener"] = Listener(session.alias, settings, socket.socket.close)
    return listener.endpoint


@handles(CloseTrialListener)
def close_listener(session: Session) -> None:
    if listener := session.kept.pop("trial listener", None):
        listener.close()


@handles(BeginLinkTrial)
def begin_trial(session: Session, settings: LinkSettings, targets: dict[str, list[Route]]) -> None:
    trial = session.kept["link trial"] = _RouteTrial(settings, targets)
    trial.start()


@handles(GetLinkTrial)
def get_trial(session: Session) -> dict[str, TrialResult] | None:
    trial: _RouteTrial | None = session.kept.get("link trial")
    if not trial:  # it began under a login that has been lost
        return {}
    trial.join(_WAIT_SECONDS)
    return None if trial.is_alive() else trial.results
