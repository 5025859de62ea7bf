"""The far end of a link over ssh. It joins its stdin and stdout to a listener's socket."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys

from ...common.wire import CHUNK, write_all


def main() -> None:
    with socket.socket(socket.AF_UNIX) as listener:
        if listener.connect_ex(sys.argv[1]):
            sys.exit("the run has no process there")
        targets = {0: listener.fileno(), listener.fileno(): 1}
        with contextlib.suppress(ConnectionError):
            while True:
                for source in select.select(list(targets), [], [])[0]:
                    if not (data := os.read(source, CHUNK)):
                        return
                    write_all(targets[source], data)
