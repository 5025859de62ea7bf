"""The log behind `--verbose` and each run's debug.log.

Write what is being done and on which node, as `log.debug("%s: syncing", alias)`. Never write the value of a
variable, a token, a password, a command or a request's fields, since run folders get shared.
"""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable

log = logging.getLogger("fabfleet")


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Starts a daemon thread whose messages go to the same run's debug log as the caller's."""
    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    return thread
