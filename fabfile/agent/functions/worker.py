"""A warm worker: it loads a function once, and then calls it for one cell after another.

Its stdin is a socket to the pool, on which each message is a line of JSON. The first says what to load, and is
answered by an empty line. Each later one is a call, and is answered by details for the attempt's record.
With `last` among them the worker exits. It does so too when the pool closes the socket.
"""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from typing import Any

from .target import Details, Target, UnusableError, failure

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_GROWTH_MB = 300
"""A worker is replaced once it has grown by this much more than its size after the first call."""
_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    channel, null = os.dup(0), os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    faulthandler.enable()
    _adopt_orphans()
    with open(channel, "rb", closefd=False) as messages, open(channel, "wb", closefd=False) as answers:

        def answer(line: str) -> None:
            answers.write(line.encode() + b"\n")
            answers.flush()

        def receive() -> Any:
            """A long message comes as the name of a file, so that the pool never waits for us."""
            line = messages.readline()
            message = json.loads(line.decode()) if line else None
            if not isinstance(message, str):
                return message
            with open(message, "rb") as file:
                os.unlink(message)
                return json.load(file)

        with contextlib.suppress(ConnectionError):
            if _serve(receive, answer):
                return
    # Nobody reads our output any more, and an exit handler must not fail on that.
    os.dup2(null, 1)
    os.dup2(null, 2)


def _serve(receive: Callable[[], Any], answer: Callable[[str], None]) -> bool:
    """Says whether it ends as a part of the last cell."""
    spec, run_folder = receive()
    pid, cwd = os.getpid(), os.getcwd()
    sys.argv[:] = [spec["name"].rpartition(":")[0]]
    sys.path.insert(0, cwd)
    try:
        call = _load(spec, run_folder)
    except UnusableError as error:
        answer(_encode({**failure(error), "refused": str(error), "last": True}))
        return True
    except BaseException as error:
        details = failure(error)
        why = details["note"] if "calls" in spec else f"cannot load {spec['name']}: {details['note']}"
        answer(_encode({**details, "refused": why, "last": True}))
        return True
    answer("")
    leaks, log, streams = _LeakCheck(), os.dup(1), (sys.stdout, sys.stderr)
    while message := receive():
        values, variables = message
        if variables:
            os.environ.update(variables)
        began = time.monotonic()
        details = call(values)
        if os.getpid() != pid:  # the function has forked, and returned twice
            os._exit(details["exit_code"])
        details["wall_s"] = round(time.monotonic() - began, 6)
        details["max_rss_mb"] = peak = round(resource.getrusage(0).ru_maxrss * _RSS_UNIT / 1e6, 1)
        try:
            for stream in {sys.stdout, sys.stderr, *streams}:
                stream.flush()
            sys.stdout, sys.stderr = streams
            os.dup2(log, 1)
            os.dup2(log, 2)
            os.chdir(cwd)
        except Exception:  # the function has closed them
            details["last"] = True
        if spec["fresh"] or leaks.found(peak):
            details["last"] = True
        answer(_encode(details))
        if details.get("last"):
            return True
    return False


def _load(spec: dict[str, Any], run_folder: str) -> Callable[[dict[str, str]], Details]:
    if "calls" not in spec:
        return Target(spec["name"]).call
    runner = importlib.import_module(".calls", __package__).Runner(spec["calls"], run_folder)
    return lambda values: runner(values["call"], values["out"])


class _LeakCheck:
    """Tells when a call has left behind processes, much memory, or half of the files that may be open."""

    def __init__(self) -> None:
        self._imports_have_children = _has_children()
        self._most_mb = 0.0
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_files = limit // 2 if limit > 0 else sys.maxsize

    def found(self, peak_mb: float) -> bool:
        self._most_mb = self._most_mb or 2 * peak_mb + _GROWTH_MB
        try:
            os.close(lowest_free := os.dup(0))
        except OSError:
            return True
        if peak_mb > self._most_mb or lowest_free > self._most_files:
            return True
        return not self._imports_have_children and _has_children()


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _adopt_orphans() -> None:
    """So that a daemon which a call starts counts as our child."""
    if sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):
            import ctypes

            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
