"""A shell on a node, as a process here with a pipe in each direction."""

import atexit
import contextlib
import os
import select
import signal
import subprocess
import tempfile
import threading
import time

from ..common.wire import CHUNK
from ..errors import FleetError

_open_channels: set["Channel"] = set()


class Channel:
    def __init__(self, argv: list[str]) -> None:
        # A file, because a shared ssh master would hold a pipe open long after this process has gone.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._unread = b""
        self._writing = threading.Lock()
        try:
            # A session of its own has no terminal to prompt on, and does not get our Ctrl-C.
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                env=os.environ | {"SSH_ASKPASS_REQUIRE": "never"},
                start_new_session=True,
            )
        except FileNotFoundError:
            raise FleetError(f"{argv[0]} is not on the PATH. Install OpenSSH's client.") from None
        assert self._process.stdin and self._process.stdout
        self._input, self._output = self._process.stdin, self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        self.logged_in = False
        _open_channels.add(self)

    def write(self, data: bytes, timeout: float | None = None) -> None:
        """Writing to a dead channel does nothing: the next read tells why it ended.

        Raises TimeoutError if the far side neither takes nor sends a byte for `timeout` seconds. What it sends
        is kept for the next read, so no other thread may be reading when a timeout is given.
        """
        view = memoryview(data)
        with self._writing, contextlib.suppress(BrokenPipeError, ValueError):
            while view:
                try:
                    view = view[os.write(self._input.fileno(), view) :]
                except BlockingIOError:
                    self._wait_for_room(timeout)

    def _wait_for_room(self, timeout: float | None) -> None:
        poller = select.poll()
        poller.register(self._input, select.POLLOUT)
        if timeout is not None:
            poller.register(self._output, select.POLLIN)
        ready = dict(poller.poll(None if timeout is None else 1000 * min(timeout, 86400)))
        if not ready:
            raise TimeoutError
        if self._output.fileno() in ready:
            if not (data := self._output.read(CHUNK)):
                raise BrokenPipeError
            self._unread += data

    def read(self, timeout: float | None = None) -> bytes:
        """Some bytes, or none at the end. Raises TimeoutError after `timeout` seconds of silence."""
        if self._unread:
            data, self._unread = self._unread, b""
            return data
        deadline = time.monotonic() + timeout if timeout is not None else float("inf")
        try:
            poller = select.poll()
            poller.register(self._output, select.POLLIN)
            while not poller.poll(1000 * max(0, min(0.5, deadline - time.monotonic()))):
                if self._process.poll() is not None and not poller.poll(0):
                    return b""
                if time.monotonic() >= deadline:
                    raise TimeoutError
            return self._output.read(CHUNK) or b""
        except ValueError:  # closed by another thread
            return b""

    def wait_for_data(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            self._unread = self.read(timeout)

    def read_past(self, marker: bytes, timeout: float) -> tuple[bytes, bytes] | None:
        """What came before `marker` and the rest of its line; None if the channel ends first."""
        deadline = time.monotonic() + timeout
        seen = b""
        while True:
            before, _, after = seen.partition(marker)
            if b"\n" in after:
                rest, _, self._unread = after.partition(b"\n")
                return before, rest.strip()
            data = self.read(deadline - time.monotonic())
            if not data:
                return None
            seen = seen[-CHUNK:] + data

    def errors(self) -> str:
        """The end of stderr, once the channel has ended."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        try:
            fd = self._errors.fileno()
        except ValueError:
            return ""
        return os.pread(fd, 8192, max(0, os.fstat(fd).st_size - 8192)).decode(errors="replace")

    def hang_up(self) -> None:
        """Tells the far side to end what it is doing, and exit."""
        if self._writing.acquire(timeout=0.2):
            self._input.close()
            self._writing.release()

    def close(self, patience: float = 1) -> None:
        self.hang_up()
        if not self.logged_in and self._process.returncode is None:
            # The whole group, which holds the ssh to a jump host. After a login the master still needs that.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        try:
            self._process.wait(patience)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for file in (self._input, self._output, self._errors):
            file.close()
        _open_channels.discard(self)


@atexit.register
def close_all(patience: float = 4) -> None:
    channels = list(_open_channels)
    for channel in channels:
        channel.hang_up()
    deadline = time.monotonic() + patience
    for channel in channels:
        channel.close(max(0, deadline - time.monotonic()))
