"""Speaks up when a round's first cells all fail alike, and stops it at `--max-failures`."""

from ..common.logs import log_tail
from ..errors import Say
from ..inventory.inventory import Inventory
from ..inventory.names import fold_names
from ..protocol.sweep.delivery import LOG_NAME
from .failures import collected_groups
from .store import Store

_ENOUGH = 3
"""So many failures, with no success, are a pattern."""
_MOST_COMPARED = 50


class FailureWatch:
    def __init__(self, store: Store, inventory: Inventory, say: Say) -> None:
        self._store, self._inventory, self._say = store, inventory, say
        self._limit = store.header.get("max_failures")
        self._is_early = True

    def check(self, failed_so_far: int) -> None:
        """`failed_so_far` may include those of earlier rounds. Most calls end at that number."""
        store = self._store
        may_stop = self._limit is not None and failed_so_far >= self._limit
        if not failed_so_far or not (self._is_early or may_stop):
            return
        verdicts = {cell: each for cell, each in store.records.verdicts.items() if each.round == store.round}
        failed = [cell for cell in verdicts if store.state_of(cell) in ("failed", "timeout")]
        must_stop = self._limit is not None and len(failed) >= self._limit
        if any(each.status == "ok" for each in verdicts.values()):
            self._is_early = False
        elif self._is_early and failed and (len(failed) >= _ENOUGH or must_stop or not store.open_cells()):
            self._is_early = False
            self._explain(failed, goes_on=bool(store.open_cells()) and not (must_stop or store.is_stopped))
        if must_stop:
            if store.open_cells():
                self._say(
                    f"Stopping the run, since --max-failures is {self._limit:,} and {len(failed):,} failed."
                )
                store.mark_stopped()
            self._limit = None

    def _explain(self, failed: list[int], *, goes_on: bool) -> None:
        from .likely_cause import likely_cause

        store = self._store
        group, *others = collected_groups(store, failed[:_MOST_COMPARED])
        if others:
            return
        log = log_tail(str(store.cell_folder(failed[0]) / LOG_NAME), 4096).decode(errors="replace")
        cause = likely_cause(log, self._inventory)
        if not cause and len(failed) < _ENOUGH:
            return
        nodes = fold_names(sorted({store.records.verdicts[cell].node for cell in failed}))
        what = "cell failed" if len(failed) == 1 else f"{len(failed):,} cells all failed alike"
        lines = [f"The first {what}, on {nodes}: {group.message}", *[f"Likely cause: {cause}"] * bool(cause)]
        if goes_on:
            lines.append(f"The rest go on. To end them: stop --run {store.run.name}")
        self._say("\n  ".join(lines))
