"""The tasks: read flags, call api/, print.

Each task imports what it needs when it runs, so that listing and completing tasks stays quick.
"""

from invoke.collection import Collection

from . import (
    cells,
    dashboard,
    files,
    health,
    nodes,
    remote,
    rental,
    rerun,
    results,
    runs,
    sharing,
    sweeps,
    training,
    workers,
)
from .task import FleetTask

_MODULES = (
    nodes,
    sharing,
    files,
    remote,
    sweeps,
    rerun,
    runs,
    cells,
    results,
    dashboard,
    workers,
    training,
    health,
    rental,
)

ns = Collection(
    *(task for module in _MODULES for task in vars(module).values() if isinstance(task, FleetTask))
)
