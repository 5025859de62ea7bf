"""How far a run is, whatever its kind."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field

from ..runs.folder import RunFolder
from ..runs.handle import Counts, RunHandle


@dataclass(frozen=True)
class RunStatus:
    """The counts are of cells, of a benchmark's repeats, or of processes."""

    run: str
    kind: str
    state: str
    total: int
    ok: int
    failed: int
    running: int
    queued: int
    node_errors: dict[str, str] = field(default_factory=dict)
    """By alias, why a node could not do its part."""


def state_of(folder: RunFolder, counts: Counts) -> str:
    usual = "finished" if folder.finished else "running" if counts.running else "unfinished"
    return folder.info.get("state") or usual


def status_of(handle: RunHandle, node_errors: dict[str, str] | None = None) -> RunStatus:
    folder, counts = handle.run, handle.counts()
    return RunStatus(
        folder.name, folder.kind, state_of(folder, counts), **asdict(counts), node_errors=node_errors or {}
    )


def probed_status(handle: RunHandle) -> RunStatus:
    """Asks the run's nodes or scheduler, and collects nothing."""
    from ..transport.group import failures
    from ..transport.sessions import visit_once

    errors = failures(visit_once(handle.run.nodes(handle.inventory), handle.inventory.ssh, handle.probe))
    handle.probe_scheduler()
    return status_of(handle, errors)
