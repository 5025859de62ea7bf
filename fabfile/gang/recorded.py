"""A gang that forms a run, from the side of the controller that starts it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator

from ..config.value import Value
from ..inventory.inventory import Project
from ..inventory.node import Node
from ..protocol.gang.record import Ending, Report, RunDescription
from ..runs.folder import RunFolder, is_run, run_name
from .gang import Gang
from .process import Process
from .states import ListedProcess, Reports, store_reports

STARTUP_SECONDS = 0.5
"""Seconds that a gang is watched before it is left alone, so that a command that cannot run is reported."""

_ENDINGS: dict[str, Ending] = {"cancelled": "stopped", "exit": "finished"}
"""By the kind of failure."""


def check_new_run(project: Project, name: Value | None) -> None:
    """Refuses a bad name before any node is contacted. The folder is made only once they have answered."""
    if name and is_run(project.results / run_name(name)):
        raise name.error(f"the run '{name.text()}' exists already. Choose another name.")


class GangRun:
    def __init__(self, project: Project, name: Value | None, kind: str, nodes: Iterable[Node]) -> None:
        self.folder = RunFolder.create(project, name, kind, processes=[], reports={})
        self.folder.remember_nodes(nodes)
        info = self.folder.info
        self.description = RunDescription(
            id=self.folder.id,
            name=self.folder.name,
            kind=kind,
            created=info["created"],
            nodes=list(info["nodes"]),
        )
        """For the nodes to keep."""
        self._gang: Gang | None = None
        self._released = False

    def track(self, gang: Gang, processes: list[Process]) -> None:
        """Call it before the processes start."""
        self._gang = gang
        listed = [ListedProcess(name=p.name, node=p.node, service=p.service) for p in processes]
        self.folder.update(processes=listed)

    def release(self, rendezvous: tuple[str, int] | None = None) -> None:
        assert self._gang
        self._gang.release(rendezvous)
        self._released = True
        self.folder.update(reports=self._reports(None))

    @contextlib.contextmanager
    def controlled(self) -> Iterator[None]:
        """Put it around the gang's own `with`. Afterwards the run is finished, unless it was released."""
        with self.folder.controlled(5):
            ending: Ending = "finished"
            try:
                yield
            except KeyboardInterrupt:
                ending = "stopped"
                raise
            finally:
                failure = self._gang.failure if self._gang else None
                if failure:
                    ending = _ENDINGS.get(failure.kind, "lost")
                if not self._released:
                    store_reports(self.folder, self._reports(ending))

    def _reports(self, ending: Ending | None) -> Reports:
        """The reports that the nodes themselves would give."""
        codes: dict[str, dict[str, int | None]] = {alias: {} for alias in self.folder.info["nodes"]}
        for process, progress in self._gang.progress.items() if self._gang else ():
            codes[process.node][process.name] = progress.exit_code
        return {alias: Report(codes=own, ending=ending) for alias, own in codes.items()}
