"""Finding a project's runs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from .base import ClusterBase, public
from .options import Options
from .results import Names, results_of

if TYPE_CHECKING:
    from ..reports.results.query import Results
    from ..runs.handle import Cleaned
    from .run import Run


class RunMethods(ClusterBase):
    @public
    def runs(self) -> list[Run]:
        """The project's runs, oldest first. Contacts no node."""
        from ..runs.folder import list_runs
        from .run import Run

        return [Run(self._scope, folder) for folder in list_runs(self._scope.inventory.project)]

    @public
    def clean_all(self, *, force: bool = False, dry_run: bool = False) -> dict[str, Cleaned]:
        """`Run.clean` for every finished run, by name."""
        from ..runs.folder import list_runs
        from .run import Run

        finished = [
            Run(self._scope, each) for each in list_runs(self._scope.inventory.project) if each.finished
        ]
        return {run.name: run.clean(force=force, dry_run=dry_run) for run in finished}

    @public
    def results(
        self,
        runs: str | Sequence[str] | None = None,
        *,
        by: Names | None = None,
        field: Names | None = None,
        where: str | None = None,
        stat: Names | None = None,
        sort: str | None = None,
        descending: bool = False,
        top: int | None = None,
    ) -> Results:
        """`Run.results` over several runs together, whose rows then have the key `run`."""
        names = Options("results", run=runs).or_blank("run").texts()
        chosen: Sequence[str | None] = [each for text in names for each in text.split(",")]
        folders = [self._find_run(name, kinds=["sweep", "bench"]).folder for name in chosen or [None]]
        return results_of(
            self._scope,
            folders,
            by=by,
            field=field,
            where=where,
            stat=stat,
            sort=sort,
            descending=descending,
            top=top,
        )

    def open_run(self, name: str | None = None) -> Run:
        """The run of that name. Without one it is the only unfinished run, or else the latest."""
        return self._find_run(name)

    @public
    def _find_run(
        self,
        name: str | None,
        ask: Callable[[list[str]], str] | None = None,
        kinds: Collection[str] = (),
        stopped_too: bool = False,
    ) -> Run:
        """With `ask`, several unfinished runs are a question, and not a reason to take the latest."""
        from ..runs.folder import find_run
        from .run import Run

        given = Options("open_run", run=name).get("run")
        return Run(self._scope, find_run(self._scope.inventory.project, given, ask, kinds, stopped_too))
