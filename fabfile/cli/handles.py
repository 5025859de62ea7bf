"""Finds the capability that knows a kind of run."""

from dataclasses import asdict
from importlib import import_module
from typing import Any

from ..inventory.inventory import Inventory
from ..runs.folder import RunFolder
from ..runs.handle import RunHandle
from .console import say

_HANDLES = {
    "sweep": ("..sweep.handle", "SweepHandle"),
    "bench": ("..bench.handle", "BenchHandle"),
    "workers": ("..gang.handle", "GangHandle"),
    "launch": ("..gang.handle", "GangHandle"),
}


def open_handle(run: RunFolder, inventory: Inventory) -> RunHandle:
    module, name = _HANDLES.get(run.kind, ("..runs.handle", "RunHandle"))
    handle: RunHandle = getattr(import_module(module, __package__), name)(run, inventory, say)
    return handle


def describe_run(handle: RunHandle) -> dict[str, Any]:
    run, counts = handle.run, handle.counts()
    state = "finished" if run.finished else "running" if counts.running else "unfinished"
    return {"run": run.name, "kind": run.kind, "state": run.info.get("state") or state} | asdict(counts)
