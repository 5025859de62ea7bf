"""The kinds of run, and what the tasks and the dashboard do for each.

To add one, subclass `RunKind` and list it in `KINDS`. Its methods reach their work through lazy.py, so that a task
loads only the capabilities of the runs that it touches.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from importlib import import_module
from typing import Any, Literal, NamedTuple

from ..inventory.inventory import Inventory
from ..runs.folder import RunFolder
from ..runs.handle import Counts, FoundPart, RunHandle
from ..transport.agent_client import AgentClient
from . import lazy
from .base import Scope
from .options import OnOutput, Options

Row = dict[str, Any]

Ability = Literal["attach", "rows", "report", "cells"]
"""What only some kinds can do: `watch` and `resume`; `results`; `report`; and all that acts on a sweep's cells."""

NEEDS: dict[str, Ability] = {
    "watch": "attach",
    "resume": "attach",
    "results": "rows",
    "report": "report",
    "cells": "cells",
    "rerun": "cells",
    "export": "cells",
}
"""By task, the ability that a run must have for it. Other tasks suit every run."""


class Display(NamedTuple):
    """How the caller of `watch` or `resume` wants to see the run. Each kind uses the parts that suit it."""

    progress: bool | None = None
    on_output: OnOutput | None = None
    on_layout: Callable[[str], None] | None = None
    on_plan: Callable[[Any], None] | None = None
    """Gets a sweep's `ResumePlan`."""


class Recovery(NamedTuple):
    """How runs that results/ lacks are found on the nodes."""

    find: Callable[[AgentClient, list[str]], Sequence[FoundPart]]
    """A node's parts of all runs but those with the given ids."""
    rebuild: Callable[[Inventory, list[Any]], RunFolder]
    tally: Callable[[list[Any]], Counts]
    """Counts a run's work. Like `rebuild`, it takes the parts of one run."""


class RunKind:
    """The base class only lists a run, which suits a kind that only a newer version knows."""

    noun = "process"
    """What the run's counts are of."""
    abilities: tuple[Ability, ...] = ()
    handle = "runs.handle.RunHandle"
    """The class that does `status`, `collect`, `logs`, `stop` and `clean`."""
    view = "api.live.views.RunView"
    """The class through which the dashboard follows the run."""
    needs_driver = False
    """Whether `wait` must attach to a run that has no controller, as `watch` does."""
    is_collected_by_clean = True
    """Whether `clean` fetches its results first.

    If not, `clean --all` removes a folder that it has rebuilt, as that is empty.
    """

    def recovery(self) -> Recovery | None:
        return None

    def owes_collect(self, run: RunFolder) -> bool:
        """Whether a finished run needs `collect`, since the task that saw it end may only have been reading."""
        return False

    def builds_on(self, run: RunFolder) -> set[str]:
        """The ids of the runs whose rows this one needs."""
        return set()

    def preview(self, run: RunFolder, rows: int, columns: int) -> tuple[list[str], list[list[str]]]:
        """The headers and rows that a notebook shows."""
        return [], []

    # The ability `attach`.

    def watch(self, scope: Scope, run: RunFolder, display: Display) -> lazy.run.RunOutcome:
        raise NotImplementedError

    def resume(
        self, scope: Scope, run: RunFolder, options: Options, wait: bool, display: Display
    ) -> lazy.run.RunOutcome | None:
        raise NotImplementedError

    # The ability `rows`.

    def rows(self, scope: Scope, run: RunFolder) -> Iterable[Row]:
        raise NotImplementedError

    def comparable_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        """The rows that may share a statistic, however they are grouped. `notes` are told of stale ones."""
        return self.rows(scope, run)

    def flat_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        """Rows with `run`, `name`, `status`, `params.NAME` and `result.NAME`. `notes` are told what is left out."""
        raise NotImplementedError

    def fetch_rows(self, scope: Scope, run: RunFolder) -> dict[str, str]:
        """Called before `results` reads the rows. Returns the failures of nodes."""
        return {}

    # The ability `report`.

    def page(self, scope: Scope, run: RunFolder, options: Options) -> str:
        raise NotImplementedError


class Sweep(RunKind):
    noun = "cell"
    abilities = ("attach", "rows", "report", "cells")
    handle = "sweep.handle.SweepHandle"
    view = "api.live.sweep_view.SweepView"
    needs_driver = True
    is_collected_by_clean = False

    def recovery(self) -> Recovery:
        module = lazy.sweep_recovery
        return Recovery(module.list_sweeps, module.rebuild_sweep, module.count_cells)

    def owes_collect(self, run: RunFolder) -> bool:
        return lazy.driver.owes_notify(lazy.store.Store(run))

    def builds_on(self, run: RunFolder) -> set[str]:
        return {parent["id"] for parent in lazy.store.Store(run).header.get("parents", {}).values()}

    def preview(self, run: RunFolder, rows: int, columns: int) -> tuple[list[str], list[list[str]]]:
        return lazy.sweep_summary.results_table(lazy.store.Store(run), rows, columns)

    def watch(self, scope: Scope, run: RunFolder, display: Display) -> lazy.run.RunOutcome:
        with lazy.progress.progress_display(display.progress) as show:
            return lazy.rounds.watch(scope, run, show)

    def resume(
        self, scope: Scope, run: RunFolder, options: Options, wait: bool, display: Display
    ) -> lazy.run.RunOutcome | None:
        return lazy.rounds.resume(scope, run, options, wait, display)

    def rows(self, scope: Scope, run: RunFolder) -> Iterable[Row]:
        return map(dict, lazy.reader.Reader(lazy.store.Store(run), scope.inventory).rows())

    def comparable_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        return lazy.results.rows_of_one_version(
            lazy.reader.Reader(lazy.store.Store(run), scope.inventory), notes
        )

    def flat_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        return lazy.data.sweep_rows(run, notes, scope.inventory)

    def fetch_rows(self, scope: Scope, run: RunFolder) -> dict[str, str]:
        if run.finished or run.has_controller:
            return {}
        return lazy.sweep_handle.SweepHandle(run, scope.inventory, scope.say).collect(notifies=False)

    def page(self, scope: Scope, run: RunFolder, options: Options) -> str:
        return lazy.sweep_report.sweep_page(lazy.store.Store(run), scope.inventory, options)


class Bench(RunKind):
    noun = "repeat"
    abilities = ("rows", "report")
    handle = "bench.handle.BenchHandle"
    view = "api.live.views.BenchView"

    def rows(self, scope: Scope, run: RunFolder) -> Iterable[Row]:
        return lazy.bench_rows.read_rows(lazy.bench_rows.out_of(run))

    def flat_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        return lazy.data.benchmark_rows(run, notes)

    def page(self, scope: Scope, run: RunFolder, options: Options) -> str:
        return lazy.bench_report.bench_page(run, options.get("field"), options.get("by"))


class Workers(RunKind):
    handle = "gang.handle.GangHandle"
    view = "api.live.views.GangView"

    def recovery(self) -> Recovery:
        module = lazy.gang_recovery
        return Recovery(module.list_gangs, module.rebuild_run, module.count_processes)


class Launch(Workers):
    abilities = ("attach", "rows", "report")
    handle = "training.handle.JobHandle"

    def rows(self, scope: Scope, run: RunFolder) -> Iterable[Row]:
        self.fetch_rows(scope, run)
        return lazy.launch_report.launch_rows(self._handle(scope, run), [])

    def flat_rows(self, scope: Scope, run: RunFolder, notes: list[str]) -> Iterable[Row]:
        return lazy.launch_report.flat_launch_rows(self._handle(scope, run), notes)

    def fetch_rows(self, scope: Scope, run: RunFolder) -> dict[str, str]:
        # Even a finished job's logs may be only on the nodes. Asking for some fetches all, and reports failures.
        for _ in self._handle(scope, run).logs(None, failed=True, follow=False):
            pass
        return {}

    def page(self, scope: Scope, run: RunFolder, options: Options) -> str:
        self.fetch_rows(scope, run)
        return lazy.launch_report.launch_page(self._handle(scope, run), options)

    def _handle(self, scope: Scope, run: RunFolder) -> lazy.jobs.JobHandle:
        return lazy.jobs.JobHandle(run, scope.inventory, scope.say)

    def owes_collect(self, run: RunFolder) -> bool:
        return True

    def watch(self, scope: Scope, run: RunFolder, display: Display) -> lazy.run.RunOutcome:
        return lazy.jobs.watch(scope, run, display.on_output)

    def resume(
        self, scope: Scope, run: RunFolder, options: Options, wait: bool, display: Display
    ) -> lazy.run.RunOutcome:
        options.update(Options("resume", detach=not wait))
        return lazy.jobs.resume(scope, run, options, display.on_layout, display.on_output)


KINDS = {"sweep": Sweep(), "bench": Bench(), "workers": Workers(), "launch": Launch()}
"""The kinds by their name in run.json. Where `watch` or `resume` could mean runs of several, the first is preferred."""


def kind_of(run: RunFolder) -> RunKind:
    return KINDS.get(run.kind) or RunKind()


def kinds_with(ability: Ability) -> list[str]:
    return [name for name, kind in KINDS.items() if ability in kind.abilities]


def load_class(path: str) -> Any:
    """Imports a kind's `handle` or `view`, whose dotted `path` starts below the package."""
    module, _, name = path.rpartition(".")
    return getattr(import_module(f"..{module}", __package__), name)


def open_handle(run: RunFolder, scope: Scope) -> RunHandle:
    handle: RunHandle = load_class(kind_of(run).handle)(run, scope.inventory, scope.say)
    return handle
