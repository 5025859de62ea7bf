"""When a sweep will end, and which of its running cells are the oldest or overdue."""

import heapq
import time
from collections.abc import Iterable, Sequence

from ..inventory.inventory import Inventory
from ..protocol.sweep.status import AttemptView
from ..runs.handle import OldCell, Outlook
from ..runs.last_seen import write_last_seen
from ..scheduling.timing import Sample, Timing
from .engines.base import Progress
from .engines.ssh.capacity import starting_speeds
from .store import Store

_OLDEST = 5
_BRIEF_CELL = 1.0


def timing_of(store: Store, inventory: Inventory, uncollected: Iterable[AttemptView] = ()) -> Timing:
    ok = {n: Sample(n, v.node, v.wall) for n, v in store.records.verdicts.items() if v.status == "ok"}
    ok |= {view["cell"]: _sample(view) for view in uncollected if view["status"] == "ok"}
    header = store.header
    priced = {path for path, at in header["configs"].items() if header["recipes"][at]["has_cost"]}
    return Timing(
        store.cells, ok.values(), starting_speeds(inventory, list(inventory.nodes.values())), priced
    )


def _sample(view: AttemptView) -> Sample:
    return Sample(view["cell"], view["node"], view["age_s"])


def outlook_of(store: Store, timing: Timing, running: Sequence[AttemptView], backlog: float) -> Outlook:
    """`backlog` is `timing.backlog` of the cells that have not ended, with the running ones."""
    samples = list(map(_sample, running))
    slow = {sample for sample in samples if timing.is_slow(*sample)}
    oldest = []
    for sample in heapq.nlargest(_OLDEST, samples, key=lambda each: (each in slow, each.seconds)):
        usual = timing.usual(sample.cell, sample.node)
        oldest.append(
            OldCell(
                name=store.cells[sample.cell].name,
                node=sample.node,
                age_s=round(sample.seconds, 1),
                usual_s=usual and round(usual, 2),
                slow=sample in slow,
            )
        )
    queued = max(0, backlog - timing.backlog({sample.cell for sample in samples}))
    left = timing.seconds_left(samples, queued)
    return Outlook(left and round(left, 1), oldest, len(slow))


class Watcher:
    """Gives an attached controller's progress its outlook, and notes it for `runs`. It runs on that thread."""

    def __init__(self, store: Store, inventory: Inventory) -> None:
        self._store = store
        self._inventory = inventory
        self._timing: Timing | None = None
        self._backlog = 0.0
        self._fitted = -1
        self._fit_at = self._look_at = self._write_at = 0.0
        self._outlook = Outlook()
        self._latest: Progress | None = None

    def complete(self, progress: Progress) -> Progress:
        self._latest, now = progress, time.monotonic()
        if now >= self._write_at:
            self._write_at = now + 1
            self.save()
        # Where no cell lasts a second, none is worth naming, and the engine's ETA counts its overhead too.
        if max((view["age_s"] for view in progress.attempts), default=0) >= _BRIEF_CELL and not self._timing:
            self._fit(now)
        if not self._timing:
            return progress
        if now >= self._fit_at and self._fitted != self._store.records.end:
            self._fit(now)
        if now >= self._look_at:
            running = [view for view in progress.attempts if self._store.is_open(view["cell"])]
            self._outlook = outlook_of(self._store, self._timing, running, self._backlog)
            self._look_at = now + 50 * (time.monotonic() - now)
        progress.oldest, progress.overdue = self._outlook.oldest, self._outlook.overdue
        # The ssh engine knows where each queued cell will run, but it waits for hung cells too.
        if progress.overdue or (not progress.nodes and self._outlook.seconds_left is not None):
            progress.seconds_left = self._outlook.seconds_left
        return progress

    def _fit(self, now: float) -> None:
        self._fitted = self._store.records.end
        self._timing = timing_of(self._store, self._inventory)
        self._backlog = self._timing.backlog(self._store.open_cells())
        self._fit_at = now + 100 * (time.monotonic() - now)

    def save(self) -> None:
        if latest := self._latest:
            write_last_seen(
                self._store.run, self._store.round, latest.running + latest.starting, latest.attempts
            )
