"""Answers the controller's requests, one at a time, until its channel closes.

A request names a function of this package, as `module.function`. It is called with the session and the
request's arguments, and its module is imported only then, which keeps the helper's start short.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from .command import expand_home
from .wire import CHUNK, RefusedError, Wire, write_all

CRASHED = 200
"""Above 127, so that the login script does not go on to try another Python."""


class Session:
    def __init__(self, wire: Wire, node: dict[str, Any]) -> None:
        self.wire = wire
        self.alias: str = node["alias"]
        self.workdir = expand_home(node["workdir"])
        self.python: str = os.path.expanduser(node["python"])
        self.env: dict[str, str] = node["env"]
        self.kept: dict[str, Any] = {}
        """What an operation keeps between requests."""

    @property
    def state(self) -> str:
        return os.path.join(self.workdir, ".fabfleet")

    @property
    def values(self) -> dict[str, str]:
        return {"node": self.alias, "python": self.python}


def serve(node: dict[str, Any]) -> None:
    status = CRASHED
    try:
        wire = Wire(lambda: os.read(0, CHUNK), lambda data: write_all(1, data))
        session = Session(wire, node)
        paths = {"python": session.python, "workdir": session.workdir}
        wire.send({**paths, "cores": core_count(), "has_python": _runs_as(session.python)})
        while True:
            request = wire.receive()
            # Bytes here are the rest of a stream whose operation has failed already.
            if not isinstance(request, bytes):
                wire.send(_answer(session, request))
    except (EOFError, BrokenPipeError):
        status = 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(status)


def _runs_as(python: str) -> bool:
    """Whether this very process shows that the node's Python exists."""
    return python in (sys.executable, os.path.basename(sys.executable))


def _answer(session: Session, request: dict[str, Any]) -> dict[str, Any]:
    module, _, function = request["op"].partition(".")
    operation = getattr(__import__(f"{__package__}.{module}", fromlist=[function]), function)
    try:
        return {"reply": operation(session, **request["args"])}
    except BrokenPipeError:
        raise
    except RefusedError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": describe(error)}


def describe(error: OSError) -> str:
    reason = error.strerror or str(error)
    return f"{reason}: {error.filename2 or error.filename}" if error.filename else reason


def core_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def program(module: str, *arguments: str, home: str | None = None) -> list[str]:
    """The command line that runs `main` of one of this package's modules in a new process."""
    parent = home or os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    code = f"import sys; sys.path.insert(0, {parent!r}); from {__package__}.{module} import main; main()"
    return [os.path.realpath(sys.executable), "-I", "-S", "-X", "utf8", "-c", code, *arguments]
