"""Runs the web server in a thread, where uvicorn installs no signal handlers."""

from __future__ import annotations

import socket
from collections.abc import Callable

import uvicorn

from ..api.monitor.monitor import Monitor
from ..debug import start_thread
from .guards import Guard
from .routes import application


def serve(monitor: Monitor, listener: socket.socket, token: str) -> Callable[[], None]:
    """Returns the function that ends it."""
    config = uvicorn.Config(
        Guard(application(monitor, token), token),
        loop="asyncio",
        http="h11",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # it would hold the token
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=60,
    )
    server = uvicorn.Server(config)
    thread = start_thread(lambda: server.run([listener]))

    def stop() -> None:
        server.should_exit = True
        thread.join()

    return stop
