"""The few calls of an SFTP client that Fabric's `put` and `get` make, done with sh and cat.

So Fabric's own code resolves paths and modes, and a node needs no SFTP server and may print when it logs in.
"""

from __future__ import annotations

import errno
import os
import shutil
import stat
from collections.abc import Callable
from typing import IO, Any

from ..common.command import quote
from ..common.wire import CHUNK
from .login import Login
from .script import RemoteScript

_MODE_BITS = [0o400, 0o200, 0o100, 0o040, 0o020, 0o010, 0o004, 0o002, 0o001]
_SPECIAL_BITS = {2: stat.S_ISUID, 5: stat.S_ISGID, 8: stat.S_ISVTX}


class RemoteFiles:
    def __init__(self, login: Login) -> None:
        self._login = login
        self._home: str | None = None

    def getcwd(self) -> str:
        if not self._home:
            self._home = os.fsdecode(self._ask("pwd", "~")[:-1])
        return self._home

    def stat(self, path: str) -> os.stat_result:
        """Only the mode is filled in. `ls` tells it, since the flags of `stat` differ between systems."""
        letters = self._ask(f"ls -ldLn -- {quote(path)}", path)[:10].decode()
        mode = stat.S_IFDIR if letters[0] == "d" else stat.S_IFREG
        for at, letter in enumerate(letters[1:]):
            mode |= (_MODE_BITS[at] if letter in "rwxst" else 0) | (
                _SPECIAL_BITS[at] if letter in "sStT" else 0
            )
        return os.stat_result((mode, *[0] * 9))

    def chmod(self, path: str, mode: int) -> None:
        self._ask(f"chmod {mode:o} {quote(path)}", path)

    def get(self, remotepath: str, localpath: str) -> None:
        """A download that fails leaves the file that was there."""
        target = os.path.realpath(localpath)
        draft = f"{os.path.dirname(target)}/.fabfleet-{os.urandom(6).hex()}"
        if os.path.isdir(target):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), localpath)
        try:
            with open(draft, "xb") as file:
                if os.path.exists(target):
                    shutil.copymode(target, draft)
                self.getfo(remotepath, file)
            os.replace(draft, target)
        finally:
            if os.path.exists(draft):
                os.unlink(draft)

    def getfo(self, remotepath: str, fl: IO[bytes]) -> None:
        self._run(f"cat -- {quote(remotepath)}", remotepath, fl.write)

    def put(self, localpath: str, remotepath: str) -> None:
        with open(localpath, "rb") as file:
            is_local = self._login.node.local
            if not (is_local and os.path.exists(remotepath) and os.path.samefile(localpath, remotepath)):
                self.putfo(file, remotepath)

    def putfo(self, fl: IO[Any], remotepath: str) -> None:
        # Shells word a failed redirection in their own ways, and tee does not.
        path = quote(remotepath)
        self._run(f"tee -- {path} </dev/null && cat > {path}", remotepath, len, source=fl)

    def _ask(self, command: str, path: str) -> bytes:
        answer = bytearray()
        self._run(command, path, answer.extend)
        return bytes(answer)

    def _run(
        self, command: str, path: str, take: Callable[[bytes], object], source: IO[Any] | None = None
    ) -> None:
        """Raises the OSError that the node's message stands for."""
        script = f"cd; export LC_ALL=C; {command}"
        with RemoteScript(self._login, script, stdin=source is not None, stderr=True) as running:
            if source is not None:
                while running.channel.is_taking_input and (data := source.read(CHUNK)):
                    running.channel.write(data.encode() if isinstance(data, str) else data)
                running.channel.hang_up()
            for data in running.output():
                take(data)
            if running.checked_status():
                message = b"".join(running.errors()).decode(errors="replace").strip()
                code = next((n for n in errno.errorcode if message.endswith(f": {os.strerror(n)}")), None)
                where = f"{self._login.node.alias}:{path}"
                raise OSError(code or errno.EIO, os.strerror(code) if code else message, where)
