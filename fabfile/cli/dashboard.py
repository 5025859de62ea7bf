"""The task that serves the live page."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from .console import say
from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(Flag("port", "The port on this machine's loopback. Default: any free one."), INVENTORY, NODES, JSON)
def dashboard(flags: Flags) -> int:
    """Serve a live page of the nodes and runs on this machine, until Ctrl-C."""
    import threading

    from .signals import ended_like_ctrl_c

    with ended_like_ctrl_c(), flags.cluster.dashboard(**flags.arguments()) as served:
        flags.answer({"port": served.port, "url": served.url}, served.url)
        sys.stdout.flush()
        say("Open this address in a browser. Serving until Ctrl-C.")
        threading.Event().wait()
    return 0
