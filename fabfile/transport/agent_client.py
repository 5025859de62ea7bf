"""Starts the agent (agent/) on a node and calls its operations."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any, cast

from ..common.command import quote
from ..common.wire import Wire
from ..errors import NodeError, UnreachableError
from ..protocol.request import Frame, Reply, Request, StreamingRequest
from .agent_package import PACKAGE, agent_digest, agent_sources
from .connection import NodeConnection, new_marker, shell_path

# The node's own Python may be one that project.setup has yet to build, so python3 stands in.
_LOGIN = """{{ for python in {python} python3; do
"$python" -I -S -X utf8 -c {boot}; status=$?
if [ $status = 0 ] || [ $status -gt 127 ]; then exit $status; fi
done; echo {marker} no-python; exit 0; }}
"""

_BOOT = """import json, os, sys
if sys.version_info < (3, 9): sys.exit(1)
folder = os.path.expanduser("~/.fabfleet/agent/{digest}")
cached = os.path.isdir(folder)
print("{marker}", "cached" if cached else "send", flush=True)
sent = json.loads(sys.stdin.buffer.readline() or os._exit(0))
if not cached: exec(sent["install"])
sys.path.insert(0, folder)
from {package}.agent.server import serve
serve(sent["node"])"""

_INSTALL = """import shutil
draft = folder + "." + os.urandom(4).hex()
try:
    for name, source in sent["files"].items():
        os.makedirs(os.path.dirname(draft + "/{package}/" + name), exist_ok=True)
        with open(draft + "/{package}/" + name, "w") as file: file.write(source)
    os.rename(draft, folder)
except OSError as error:
    shutil.rmtree(draft, ignore_errors=True)
    if not os.path.isdir(folder):
        print("cannot write to ~/.fabfleet:", error.strerror, file=sys.stderr, flush=True)
        os._exit(200)"""


def agent_files() -> tuple[str, dict[str, str]]:  # UNTYPED
    return agent_digest(), {name: source.decode() for name, source in agent_sources().items()}


class AgentClient:
    """One request at a time. Closing it ends whatever the agent has not detached."""

    def __init__(self, connection: NodeConnection) -> None:
        self.connection = connection
        self.node = node = connection.node
        digest, files = agent_files()
        marker = new_marker()
        boot = _BOOT.format(digest=digest, marker=marker, package=PACKAGE)
        script = _LOGIN.format(python=shell_path(node.python), boot=quote(boot), marker=marker)
        self.channel, state = connection.start(script, marker)
        if state == b"no-python":
            self.close()
            tried = " or ".join(dict.fromkeys([node.python, "python3"]))
            raise NodeError(
                f"there is no Python 3.9 or newer as {tried}. Install one there "
                "(on a Mac: xcode-select --install), or set python in hosts.yaml."
            )
        settings = {"alias": node.alias, "workdir": node.workdir, "python": node.python, "env": node.env}
        install = {"install": _INSTALL.format(package=PACKAGE), "files": files} if state == b"send" else {}
        self.channel.write(json.dumps({"node": settings, **install}).encode() + b"\n")
        self._timeout: float | None = None
        self.wire = Wire(lambda: self.channel.read(self._timeout), self.channel.write)
        hello = self.receive()
        self.python: str = hello["python"]
        self.workdir: str = hello["workdir"]
        self.has_python: bool = hello["has_python"]
        self.cores: int = hello["cores"]
        self.slots: int = node.slots or self.cores

    def __enter__(self) -> AgentClient:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.channel.close(5)

    def call(
        self, request: Request[Reply], *, send: Iterable[bytes] | None = None, timeout: float | None = None
    ) -> Reply:
        """`send` is for a request that a stream of bytes follows."""
        return cast(Reply, self.untyped_stream(**request.envelope(), send=send, timeout=timeout))

    def stream(
        self,
        request: StreamingRequest[Reply, Frame],
        on_frame: Callable[[Frame], None],
        *,
        timeout: float | None = None,
    ) -> Reply:
        return cast(Reply, self.untyped_stream(**request.envelope(), on_frame=on_frame, timeout=timeout))

    def untyped_call(self, op: str, /, **args: Any) -> Any:
        return self.untyped_stream(op, args)

    def untyped_stream(
        self,
        op: str,
        args: dict[str, Any],
        *,
        send: Iterable[bytes] | None = None,
        on_frame: Callable[[Any], None] | None = None,
        timeout: float | None = None,
    ) -> Any:
        """Calls an operation that takes a stream of bytes, or sends frames ahead of its reply."""
        self._timeout = timeout
        self.wire.send({"op": op, "args": args})
        if send is not None:
            self.wire.send_stream(send)
        while True:
            frame = self.receive()
            if isinstance(frame, dict) and "reply" in frame:
                return frame["reply"]
            if isinstance(frame, dict) and "error" in frame:
                raise NodeError(frame["error"])
            assert on_frame, f"{op} sent a frame that nobody expects"
            on_frame(frame)

    def receive(self) -> Any:
        try:
            return self.wire.receive()
        except TimeoutError:
            self.channel.close(0)
            raise UnreachableError(f"it gave no answer for {self._timeout:g} s") from None
        except EOFError:
            last_line = "".join(self.channel.errors().strip().splitlines()[-1:])
            self.channel.close(0)
            raise UnreachableError(
                "the connection was lost" + (f": {last_line}" if last_line else "")
            ) from None
