"""The code that a round runs: what identifies it, and how a node gets its copy."""

import contextlib
import hashlib
import subprocess
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..common.files import read_chunks, read_json, replace_file, write_json
from ..deploy.archive import pack
from ..deploy.sync import Sync, prepare
from ..deploy.tree import Tree
from ..errors import FleetError, NodeError, Say
from ..inventory.inventory import Inventory
from ..protocol.deploy.snapshot import CopyAsFound, CopySnapshot, FinishSnapshot, HasSnapshot, UnpackSnapshot
from ..protocol.sweep.plan import CodeVersion, FoundCode
from ..transport.agent_client import AgentClient
from .plan_copy import PlanCopy
from .store import Store

_MENTIONED = 3


def _settings_files(inventory: Inventory, configs: Iterable[str]) -> set[str | None]:
    return {*configs, inventory.project.relative(inventory.path) if inventory.path else None}


def describe_code(inventory: Inventory, tree: Tree | None, configs: list[str]) -> CodeVersion:
    """The fingerprint leaves out the sweep files and hosts.yaml, so that a wider grid is no change of code."""
    settings = _settings_files(inventory, configs)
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


def freeze(inventory: Inventory, sync: Sync, shipped: list[str], say: Say, archive: Path) -> Sync:
    """Packs the round's code into `archive`. Returns the look at the project that it was packed from."""
    # A second try gets past an editor that was saving. A file that never rests, such as a log, is taken as it is.
    with contextlib.suppress(FleetError):
        replace_file(str(archive), pack(sync.tree, sync.tree.entries))
        if not sync.tree.changed_files():
            return sync
    sync = Sync(inventory, say, also=shipped, say_left_out=False)
    replace_file(str(archive), pack(sync.tree, sync.tree.entries))
    return sync


class StoredArchive:
    """Any number of threads may read it, each from the start."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __iter__(self) -> Iterator[bytes]:
        return read_chunks(str(self._path))


class CodeSupply:
    """Gives nodes the round's code, from any number of threads. It only reads the store's header and paths.

    The run's archive is that code. A node copies its synced files instead where they are certainly the same.
    """

    def __init__(self, store: Store, inventory: Inventory, sync: Sync | None, say: Say) -> None:
        self._store = store
        self._inventory = inventory
        self._sync = sync
        self._say = say
        self._plan = PlanCopy(store)
        self._lock = threading.Lock()

    def supply(self, agent: AgentClient, source: str) -> str:
        """Returns the copy's folder, below the workdir's .fabfleet/."""
        header, folder = self._store.header, self.folder(source)
        if agent.call(HasSnapshot(folder=folder)):
            prepare(agent, self._sync)  # the environment may need building again
        else:
            if header["digest"]:
                self._copy_frozen(agent, folder, header["digest"])
            else:
                self._copy_as_found(agent, folder)
            agent.call(FinishSnapshot(folder=folder, outputs=header["outputs"]))
        self._plan.send(agent, source)
        return folder

    def folder(self, source: str) -> str:
        return f"{self._store.remote_folder(source)}/{self._store.header['copy']}"

    def _copy_frozen(self, agent: AgentClient, folder: str, digest: str) -> None:
        with self._lock:
            if self._sync is None:
                self._sync = Sync(self._inventory, self._say, also=self._store.header["shipped"])
        tree = self._sync.tree
        prepare(agent, self._sync)
        lacking = None
        if tree.digest == digest:
            lacking = agent.call(CopySnapshot(folder=folder, digest=digest, changed=tree.changed_files()))
        if lacking == []:
            return
        if not self._store.code_archive.exists():
            raise NodeError(
                "the project has changed since this run began, and the run has no copy of its code. "
                "Use resume to run today's code."
            )
        archive = self._part(lacking) if lacking else self._store.code_archive
        agent.call(UnpackSnapshot(folder=folder, on_top=bool(lacking)), send=StoredArchive(archive))

    def _part(self, paths: list[str]) -> Path:
        """An archive of only these paths. Nodes that lack the same ones share it."""
        import tarfile

        store, wanted = self._store, set(paths)
        name = hashlib.sha256(repr((store.round, paths)).encode()).hexdigest()[:16]
        part, draft = store.incoming / f"{name}.tar.gz", store.incoming / f"{name}.draft"
        with self._lock:
            if not part.exists():
                store.incoming.mkdir(exist_ok=True)
                with (
                    tarfile.open(store.code_archive, "r:gz", encoding="utf-8") as whole,
                    tarfile.open(
                        draft, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT, encoding="utf-8"
                    ) as some,
                ):
                    for member in whole:
                        if member.name in wanted:
                            some.addfile(member, whole.extractfile(member) if member.isfile() else None)
                draft.replace(part)
        return part

    def _copy_as_found(self, agent: AgentClient, folder: str) -> None:
        """Under --no-sync the first node's files are the round's code, and a node that differs is refused."""
        store, alias = self._store, agent.node.alias
        prepare(agent, None)
        found = agent.call(CopyAsFound(folder=folder, outputs=store.header["outputs"]))
        settings = _settings_files(self._inventory, store.header["configs"]) - set(store.header["shipped"])
        hashes = {path: content for path, content in found.items() if path not in settings}
        with self._lock:
            first: FoundCode | None = read_json(str(store.found_code))
            if not first or first["round"] != store.round:
                raise NodeError(
                    "the round began with --no-sync, and the run has no record of its code to compare with "
                    "this node's. Use resume to begin a new round."
                )
            if first["node"] is None:
                first = FoundCode(round=store.round, node=alias, hashes=hashes)
                write_json(str(store.found_code), first, durable=True)
                if not found:
                    self._say(
                        f"Warning: nothing was ever synced to {alias}, so the run cannot freeze the code there "
                        "or compare it with that of other nodes."
                    )
        if differing := sorted({path for path, _ in hashes.items() ^ first["hashes"].items()}):
            more = f" and {len(differing) - _MENTIONED:,} more" if len(differing) > _MENTIONED else ""
            raise NodeError(
                f"its code differs from what this round took from {first['node']}, in "
                f"{', '.join(differing[:_MENTIONED])}{more}. To use it, resume without --no-sync."
            )
