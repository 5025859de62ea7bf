"""Lets a long task end in good order when its terminal closes or it is sent `kill`."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def ended_like_ctrl_c() -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so."""
    in_main = threading.current_thread() is threading.main_thread()
    signals = [each for each in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(each) == signal.SIG_DFL]
    for number in signals if in_main else ():
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in signals if in_main else ():
            signal.signal(number, signal.SIG_DFL)
