"""The code that a round runs: what identifies it, and how a node gets its copy."""

import hashlib
import subprocess
import threading

from ..common.files import read_chunks, remove_file, replace_file
from ..deploy.archive import pack
from ..deploy.sync import Sync, prepare
from ..deploy.tree import Tree
from ..errors import NodeError, Say
from ..inventory.inventory import Inventory
from ..protocol.deploy.snapshot import CopySnapshot, UnpackSnapshot
from ..protocol.sweep.plan import CodeVersion
from ..transport.agent_client import AgentClient
from .store import Store

_MAX_KEPT_BYTES = 200 * 10**6


def describe_code(inventory: Inventory, tree: Tree | None, configs: list[str]) -> CodeVersion:
    """The fingerprint leaves out the sweep files and hosts.yaml, so that a wider grid is no change of code."""
    settings = {*configs, inventory.project.relative(inventory.path) if inventory.path else None}
    code = [path for path, signature in tree.entries.items() if signature[0] != "d"] if tree else []
    commit = _git(inventory, "rev-parse", "--verify", "--quiet", "HEAD")
    return {
        "commit": commit,
        "dirty": bool(_git(inventory, "status", "--porcelain", "--untracked-files=no")) if commit else None,
        "fingerprint": tree.hash_of(path for path in code if path not in settings) if tree else None,
    }


def _git(inventory: Inventory, *words: str) -> str | None:
    try:
        argv = ["git", "--no-optional-locks", *words]
        done = subprocess.run(argv, cwd=inventory.project.root, capture_output=True, stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None


def copy_name(digest: str | None, outputs: list[str], round: int) -> str:
    """Rounds with the same code share a copy, and so go on writing the same outputs."""
    return "code-" + hashlib.sha256(repr((digest or round, outputs)).encode()).hexdigest()[:12]


def keep_code(store: Store, tree: Tree | None, *, always: bool = False) -> None:
    """Keeps the code for nodes that join after the project has been edited."""
    remove_file(str(store.code_archive))
    if tree and (always or sum(map(tree.size_of, tree.files)) <= _MAX_KEPT_BYTES):
        replace_file(str(store.code_archive), pack(tree, tree.entries))


class CodeSupply:
    """Gives nodes the round's code, from any number of threads. It only reads the store's header and paths."""

    def __init__(self, store: Store, inventory: Inventory, sync: Sync | None, say: Say) -> None:
        self._store = store
        self._inventory = inventory
        self._sync = sync
        self._say = say
        self._scanning = threading.Lock()

    def supply(self, agent: AgentClient, source: str) -> str:
        """Returns the copy's folder, below the workdir's .fabfleet/."""
        header = self._store.header
        with self._scanning:
            if self._sync is None and header["digest"]:
                self._sync = Sync(self._inventory, self._say, also=header["shipped"])
        prepare(agent, self._sync)
        folder = self.folder(source)
        if not agent.call(CopySnapshot(folder=folder, digest=header["digest"], outputs=header["outputs"])):
            if not self._store.code_archive.exists():
                raise NodeError(
                    "the project has changed since this run began. Use resume to run today's code."
                )
            archive = read_chunks(str(self._store.code_archive))
            agent.call(UnpackSnapshot(folder=folder, outputs=header["outputs"]), send=archive)
        return folder

    def folder(self, source: str) -> str:
        return f"{self._store.remote_folder(source)}/{self._store.header['copy']}"
