"""Answers the controller's requests, one at a time, until its channel closes.

The module that handles a request is imported only when one comes, which keeps the agent's start short.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from ..common.errors import RefusedError, describe
from ..common.wire import CHUNK, Wire, write_all
from ..protocol.hello import Hello, NodeSettings
from ..protocol.request import HANDLERS, Envelope
from .session import Session, core_count

CRASHED = 200
"""Above 127, so that the login script does not go on to try another Python."""


def serve(node: NodeSettings) -> None:
    status = CRASHED
    try:
        wire = Wire(lambda: os.read(0, CHUNK), lambda data: write_all(1, data))
        session = Session(wire, node)
        python, workdir = session.python, session.workdir
        wire.send(Hello(python=python, workdir=workdir, cores=core_count(), has_python=_runs_as(python)))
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


def _answer(session: Session, request: Envelope) -> dict[str, Any]:
    module, _, function = request["op"].rpartition(".")
    loaded = __import__(f"{__package__}.{module}", fromlist=[function])
    operation = HANDLERS.get(request["op"]) or getattr(loaded, function)  # UNTYPED
    try:
        return {"reply": operation(session, **request["args"])}
    except BrokenPipeError:
        raise
    except RefusedError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"error": describe(error)}
