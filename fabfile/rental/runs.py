"""Our own runs on rented nodes, which `teardown` does not stop and which go when the nodes do."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import unquote

from ..common.files import safe_name
from ..inventory.inventory import Inventory
from ..inventory.names import fold_names
from ..protocol.rental.runs import CountUncollected, FindRuns
from ..runs.folder import RunFolder, list_runs
from ..transport.agent_client import AgentClient

Cursors = Mapping[str, dict[str, list[int]]]
"""By alias and journal, how far a run has been collected."""

_TIMEOUT = 120


@dataclass(frozen=True)
class RemainingRun:
    name: str
    running: bool
    uncollected: int
    """How many cells have ended on the node without being collected into this project."""
    folder: str
    """Where the node keeps it."""
    is_known: bool
    """Whether this project has the run's folder under results/."""


class RunFinder:
    def __init__(
        self,
        inventory: Inventory,
        cursors_of: Callable[[RunFolder], Cursors],
        unfetched_of: Callable[[RunFolder], list[str]],
    ) -> None:
        """`unfetched_of` gives the node of each collected result that has left files there."""
        self._unfetched_of = unfetched_of
        self._cursors_of = cursors_of
        runs = list_runs(inventory.project)
        # A gang's folder on a node has the id as a file name.
        self._runs = {spelling: run for run in runs for spelling in (run.id, safe_name(run.id))}
        nodes = [*inventory.nodes.values(), *(node for run in runs for node in run.nodes(inventory))]
        self._workdirs = sorted({node.workdir for node in nodes})

    def remaining_on(self, agent: AgentClient) -> list[RemainingRun]:
        remaining = []
        for found in agent.call(FindRuns(workdirs=self._workdirs), timeout=_TIMEOUT):
            run = self._runs.get(found["id"])
            by_source = {safe_name(a): own for a, own in self._cursors_of(run).items()} if run else {}
            request = CountUncollected(folder=found["folder"], cursors=by_source.get(found["source"], {}))
            uncollected = agent.call(request, timeout=_TIMEOUT)
            uncollected += list(map(safe_name, self._unfetched_of(run))).count(found["source"]) if run else 0
            if found["running"] or uncollected:
                name = run.name if run else re.sub(r"-[0-9a-f]{8}$", "", unquote(found["id"]))
                remaining.append(
                    RemainingRun(name, found["running"], uncollected, found["folder"], bool(run))
                )
        return remaining


def warnings(remaining: Mapping[str, list[RemainingRun]]) -> Iterator[str]:
    """One for each run. `remaining` is by alias."""
    by_run: dict[tuple[str, bool], list[tuple[str, RemainingRun]]] = {}
    for alias, runs in remaining.items():
        for run in runs:
            by_run.setdefault((run.name, run.is_known), []).append((alias, run))
    for (name, is_known), parts in by_run.items():
        where = fold_names(dict.fromkeys(alias for alias, _ in parts))
        is_running = any(run.running for _, run in parts)
        count = sum({run.folder: run.uncollected for _, run in parts}.values())  # members may share a home
        results = f"{count:,} {'result' if count == 1 else 'results'} not collected here"
        if is_running:
            state = f"is still running on {where}" + (f", with {results}" if count else "")
        else:
            state = f"has ended on {where}, with {results}"
        advice = f"Use {'watch or stop' if is_running else 'collect'} on it"
        if not is_known:
            advice = f"It is not under results/ here. If you need it, collect it or copy {parts[0][1].folder}"
        yield f"Warning: the run '{name}' {state}. {advice} before you stop the job at the provider."
