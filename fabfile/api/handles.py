"""Finds the capability that knows a kind of run."""

from importlib import import_module

from ..runs.folder import RunFolder
from ..runs.handle import RunHandle
from .base import Scope

_HANDLES = {
    "sweep": ("..sweep.handle", "SweepHandle"),
    "bench": ("..bench.handle", "BenchHandle"),
    "workers": ("..gang.handle", "GangHandle"),
    "launch": ("..training.handle", "JobHandle"),
}


def open_handle(run: RunFolder, scope: Scope) -> RunHandle:
    module, name = _HANDLES.get(run.kind, ("..runs.handle", "RunHandle"))
    handle: RunHandle = getattr(import_module(module, __package__), name)(run, scope.inventory, scope.say)
    return handle
