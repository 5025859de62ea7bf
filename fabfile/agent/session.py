"""What the agent knows about its node, for as long as one login lasts."""

from __future__ import annotations

import contextlib
import os
import select
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, cast

from ..common import nfs
from ..common.environment import LIBRARY_PATH, PROJECT_VARIABLE, combine, expand_home, extends, resolve
from ..common.files import make_private
from ..common.wire import Wire
from ..protocol.node import EndWhenIdle, NodeSettings, Sharing
from ..protocol.request import handles

if TYPE_CHECKING:
    from ..protocol.deploy import Activation


class Session:
    def __init__(self, wire: Wire, node: NodeSettings) -> None:
        self.wire = wire
        self.settings = node
        self.alias: str = node["alias"]
        self.workdir = expand_home(node["workdir"])
        self.python: str = os.path.expanduser(node["python"])
        self.unresolved_env = node["env"]
        """The node's `env` as it was written, for cells that extend the values of another machine."""
        self.env = resolve(node["env"], os.environ)
        """The node's `env` with the values that it has here, on top of the variables for its `gpus`."""
        if extends(LIBRARY_PATH, node["env"].get(LIBRARY_PATH, "")):
            self.env[LIBRARY_PATH] = os.environ.get(LIBRARY_PATH, "")
        # Add the `pass_env` values only after `env` is resolved, because that is written to journals.
        os.environ.update(node.get("passed", {}))
        os.environ[PROJECT_VARIABLE] = f"{self.workdir}:{node.get('project', '')}"
        self.gpus = node.get("gpus", [])
        if self.gpus:
            from ..common.gpu_variables import gpu_variables

            self.env = {**gpu_variables(self.gpus, self.environment), **self.env}
        self.timeout = node["timeout"]
        """After this many seconds without a sign of life, a process counts as frozen."""
        self.idle_limit: float | None = None
        """How long to wait for the next request, if not for as long as the login lasts."""
        self.sharing = cast(
            Sharing, {key: each for key, each in node.items() if key in Sharing.__annotations__}
        )
        self.kept: dict[str, Any] = {}
        """What an operation keeps between requests."""
        self.on_exit: list[Callable[[], None]] = []
        """What must be undone if the controller goes away between two requests."""
        self.environment_place = node.get("environment_place", "")
        self.activation: Activation | None = None
        """The build of `project.environment` that `python` and `env` point into."""
        self.activation_env: dict[str, str] = {}
        self._outside = self.python, self.unresolved_env, self.env

    def activate(self, activation: Activation | None, code: str | None = None) -> None:
        """Points the session into an environment, or out with None. The project is imported from `code` or
        the workdir.
        """
        from ..common.environment import CODE_VARIABLE

        self.python, self.unresolved_env, self.env = self._outside
        self.activation, self.activation_env = activation, {}
        if activation:
            layer = {name: text for name, text in activation["variables"].items() if name not in self.env}
            layer.update({"PATH": f"{activation['folder']}/bin:$PATH", CODE_VARIABLE: code or self.workdir})
            self.python, self.activation_env = activation["python"] or self.python, layer
            self.unresolved_env = combine(self.unresolved_env, layer)
            self.env = {**self.env, **resolve(layer, self.environment)}

    @property
    def environment(self) -> dict[str, str]:
        """The whole environment for a program that is run on the user's behalf."""
        return {**os.environ, **self.env}

    def check_controller(self, pause: float = 0) -> None:
        """Waits for at most `pause` seconds, and raises EOFError if the controller has gone."""
        if select.select([0], [], [], pause)[0]:
            self.wire.fill()

    @property
    def state(self) -> str:
        return os.path.join(self.workdir, ".fabfleet")

    def make_state_folder(self) -> None:
        if not nfs.exists(self.state):
            for folder in (self.workdir, self.state):
                os.makedirs(folder, 0o700, exist_ok=True)
            with open(os.path.join(self.state, ".gitignore"), "w") as file:
                file.write("*\n")

    @property
    def values(self) -> dict[str, str]:
        return {"node": self.alias, "python": self.python}


@handles(EndWhenIdle)
def end_when_idle(session: Session, seconds: float) -> None:
    session.idle_limit = seconds


def memory_size() -> int:
    """In MiB: the machine's memory, or less in a container that has a limit."""
    size = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
            size = min(size, int(file.read()))
    return size // 2**20


def core_count() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


# ---- Keeping other accounts out of what fabfleet makes on a node


class OwnFolders:
    """The folders that are certainly fabfleet's. Make it before the first request."""

    def __init__(self, session: Session) -> None:
        self._open = [os.path.expanduser("~/.fabfleet"), session.state]
        if not os.path.lexists(session.workdir):
            self._open.append(session.workdir)

    def close_those_that_exist(self) -> None:
        """Makes private those that exist by now. Call it after each request, since many can make one."""
        self._open = [folder for folder in self._open if not make_private(folder)]


def close_workdir(workdir: str, is_ours: bool) -> None:
    """Makes the workdir private if fabfleet made it, which goes without saying in the default place."""
    real, home = os.path.realpath(workdir), os.path.realpath(os.path.expanduser("~"))
    if os.path.join(home, "").startswith(os.path.join(real, "")):
        return
    is_default = os.path.dirname(os.path.normpath(workdir)) == os.path.expanduser("~/fabfleet")
    if is_default or is_ours:
        make_private(real)


def close_synced(workdir: str, written: Mapping[str, bool]) -> list[str]:
    """In a workdir that stays open, closes the topmost paths that sync wrote, and returns them."""
    if not os.stat(workdir).st_mode & 0o077:
        return []
    tops = [path for path, ours in written.items() if ours and not written.get(os.path.dirname(path))]
    for path in tops:
        if not os.path.islink(full := os.path.join(workdir, path)):
            make_private(full)
    return tops
