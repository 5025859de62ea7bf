"""Mirrors the project to nodes, and builds their environment."""

import fnmatch
import functools
import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Iterable
from dataclasses import dataclass

from ..errors import NodeError, Say
from ..node.mirror import folder_identity
from . import ssh
from .helper import Helper
from .inventory import Inventory
from .tree import Tree

_DEPENDENCY_FILES = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            *(
                "requirements*.txt",
                "requirements/*",
                "constraints*.txt",
                "pyproject.toml",
                "setup.py",
                "setup.cfg",
            ),
            *("environment*.y*ml", "Pipfile", "*.lock", "package.json", "package-lock.json", "Cargo.toml"),
            *("Project.toml", "Manifest.toml", "DESCRIPTION", "go.mod"),
        )
    )
)


@dataclass
class SyncReport:
    sent: int = 0
    bytes: int = 0
    removed: int = 0
    by_rsync: int = 0
    setup_ran: bool = False


class Sync:
    """One look at the project, to be applied to any number of nodes, from any number of threads."""

    def __init__(
        self, inventory: Inventory, say: Say, *, also: Iterable[str] = (), force: bool = False
    ) -> None:
        self.tree = Tree(inventory, also)
        self._setup = inventory.project.setup
        self._say = say
        self._force = force
        self._archives: dict[tuple[str, ...], Iterable[bytes]] = {}
        self._packing = threading.Lock()

    def apply(self, helper: Helper) -> SyncReport:
        report = self._mirror(helper)
        if self._setup:
            arguments = {"command": self._setup.spec, "stamp": self._setup_stamp, "force": self._force}
            report.setup_ran = helper.stream(
                "environment.set_up",
                arguments,
                on_frame=lambda _: self._say(f"{helper.node.alias}: running project.setup"),
            )
        require_python(helper)
        return report

    def _mirror(self, helper: Helper) -> SyncReport:
        tree = self.tree
        if helper.call("mirror.begin", digest=tree.digest, source=folder_identity(str(tree.root))):
            return SyncReport()
        needs = helper.call("mirror.compare", wanted=tree.entries)
        paths = needs["whole"] + needs["delta"]
        by_rsync = needs["delta"] if needs["delta"] and self._rsync(helper, needs["delta"]) else []
        if by_tar := (needs["whole"] if by_rsync else paths):
            helper.stream("mirror.unpack", {}, send=self._archive(tuple(by_tar)))
        helper.call("mirror.finish", digest=tree.digest)
        return SyncReport(len(paths), sum(map(tree.size_of, paths)), len(needs["removed"]), len(by_rsync))

    def _archive(self, paths: tuple[str, ...]) -> Iterable[bytes]:
        """Nodes that need the same files share one archive."""
        from .archive import SharedArchive

        with self._packing:
            if paths not in self._archives:
                self._archives[paths] = SharedArchive(self.tree, paths)
            return self._archives[paths]

    def _rsync(self, helper: Helper, paths: list[str]) -> bool:
        """Whether it worked. Its flags are those of rsync 2.6.9, which macOS has."""
        connection = helper.connection
        if connection.node.local or connection.login_prints or not shutil.which("rsync"):
            return False
        if not helper.call("facts.has_program", name="rsync"):
            return False
        login = [*ssh.ssh_options(connection.node, connection.settings), connection.node.host]
        # rsync hands its path to the login shell, so it gets a link with a harmless name.
        link = helper.call("mirror.plain_path")
        shell = " ".join("'" + word.replace("'", "''") + "'" for word in login[:-1])
        host = f"[{login[-1]}]" if ":" in login[-1] else login[-1]
        done = subprocess.run(
            [
                "rsync",
                "-ptIK",
                "--no-implied-dirs",
                "-0",
                "--files-from=-",
                "-e",
                shell,
                "./",
                f"{host}:{link}/",
            ],
            input=b"\0".join(os.fsencode(f"./{path}") for path in paths),
            cwd=self.tree.root,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        return done.returncode == 0

    @functools.cached_property
    def _setup_stamp(self) -> str:
        assert self._setup
        command = json.dumps(self._setup.spec, ensure_ascii=False)
        named = set(re.findall(r"\w[\w./+-]*|\.\w[\w./+-]*", command))
        watched = [path for path in self.tree.files if path in named or _DEPENDENCY_FILES.match(path)]
        return hashlib.sha256((command + self.tree.hash_of(watched)).encode()).hexdigest()


def require_python(helper: Helper) -> None:
    if not helper.has_python and not helper.call("facts.has_program", name=helper.python):
        raise NodeError(missing_python(helper.python))


def missing_python(python: str) -> str:
    return f"there is no Python at {python}. Correct python in hosts.yaml, or build it with project.setup."


def prepare(helper: Helper, sync: Sync | None) -> None:
    """Readies a node for work: syncs it or, under --no-sync, checks what it has."""
    if sync:
        sync.apply(helper)
    elif not helper.call("mirror.exists"):
        raise NodeError(f"there is no folder {helper.workdir}. Sync first, or leave out --no-sync.")
    else:
        require_python(helper)
