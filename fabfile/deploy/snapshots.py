"""Gives nodes their own copies of a run's frozen code."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from ..common.files import read_chunks
from ..errors import NodeError
from ..protocol.deploy.content import FillLargeFiles, Hashes, UnshareLargeFiles
from ..protocol.deploy.snapshot import CopySnapshot, FinishSnapshot, UnpackSnapshot
from ..transport.agent_client import AgentClient
from .frozen import FrozenCode
from .tree import Tree

_MENTIONED = 3

OnChanged = Callable[[Hashes], None]
"""It gets what a node has in the place of large files whose content is gone, and may raise to refuse the node."""


def some_paths(paths: Iterable[str]) -> str:
    paths = sorted(paths)
    more = f" and {len(paths) - _MENTIONED:,} more" if len(paths) > _MENTIONED else ""
    return ", ".join(paths[:_MENTIONED]) + more


def refuse_changed(found: Hashes) -> None:
    raise NodeError(
        f"the project's {some_paths(found)} changed after the code was frozen, and was too large to keep. "
        "Resume, or start again, to use today's files. List a file that keeps changing under project.exclude."
    )


class Snapshots:
    """Any number of threads may use it. A node copies its synced files where they are certainly the same."""

    def __init__(self, code: FrozenCode, scratch: Path) -> None:
        self._code = code
        self._scratch = scratch
        self._lock = threading.Lock()

    def place(
        self,
        agent: AgentClient,
        tree: Tree,
        folder: str,
        outputs: list[str],
        on_changed: OnChanged = refuse_changed,
    ) -> None:
        """The node must have been synced with `tree`. `folder` is below its workdir's .fabfleet/."""
        code, lacking = self._code, None
        if tree.digest == code.name:
            lacking = agent.call(CopySnapshot(folder=folder, digest=code.name, changed=tree.changed_files()))
        kept = None if lacking is None else [path for path in lacking if path not in code.unkept]
        if kept != []:
            if not code.archive.exists():
                raise NodeError(
                    "the project has changed since this run began, and the run has no copy of its code. "
                    "Use resume to run today's code."
                )
            archive = read_chunks(str(self._part(kept) if kept else code.archive))
            agent.call(UnpackSnapshot(folder=folder, on_top=bool(kept)), send=archive)
        others: Hashes = {}
        if paths := [path for path in (code.unkept if lacking is None else lacking) if path in code.unkept]:
            wanted = {path: code.unkept[path]["sha256"] for path in paths}
            modes = {path: code.unkept[path]["mode"] for path in paths}
            if others := agent.call(FillLargeFiles(folder=folder, wanted=wanted, modes=modes)):
                on_changed(others)
        large = {path: hash for path, hash in (code.large | others).items() if hash}
        agent.call(FinishSnapshot(folder=folder, outputs=outputs, large=large))

    def reuse(self, agent: AgentClient, folder: str, on_changed: OnChanged = refuse_changed) -> None:
        """Readies a copy that the node has already, and whose large files it may have shared meanwhile."""
        if self._code.large and (others := agent.call(UnshareLargeFiles(folder=folder))):
            on_changed(others)

    def _part(self, paths: list[str]) -> Path:
        """An archive of only these paths. Nodes that lack the same ones share it."""
        import tarfile

        wanted, name = set(paths), hashlib.sha256(repr((self._code.name, paths)).encode()).hexdigest()[:16]
        part, draft = self._scratch / f"{name}.tar.gz", self._scratch / f"{name}.draft"
        with self._lock:
            if not part.exists():
                self._scratch.mkdir(exist_ok=True)
                with (
                    tarfile.open(self._code.archive, "r:gz", encoding="utf-8") as whole,
                    tarfile.open(
                        draft, "w:gz", compresslevel=1, format=tarfile.GNU_FORMAT, encoding="utf-8"
                    ) as some,
                ):
                    for member in whole:
                        if member.name in wanted:
                            some.addfile(member, whole.extractfile(member) if member.isfile() else None)
                draft.replace(part)
        return part
