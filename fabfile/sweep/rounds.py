"""Begins a round of a sweep: the first with `scatter`, and another with each `resume`."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..common.files import write_json
from ..config.value import Value
from ..deploy.sync import Sync
from ..errors import Say
from ..protocol.sweep.plan import FoundCode, PlanHeader
from .cells import MAX_CELLS, Cell, Namer
from .code import StoredArchive, copy_name, describe_code, freeze
from .engines.base import Engine
from .expansion import too_many
from .files import SweepFile, read_sweep_files
from .selection import describe_states
from .store import Store


class Subset(NamedTuple):
    chosen: list[int]
    under_way: list[int]
    """The open cells of a round that is still going. Choosing others does not end them."""


@dataclass
class Round:
    """A round that has been read and checked. Making one changes nothing."""

    engine: Engine
    files: list[SweepFile]
    sync: Sync | None

    @classmethod
    def read(cls, engine: Engine, configs: list[Value], *, no_sync: bool, detach: bool) -> "Round":
        files = read_sweep_files(configs, engine.inventory, engine.say)
        engine.check(files, detach=detach, no_sync=no_sync)
        return cls(
            engine, files, None if no_sync else Sync(engine.inventory, engine.say, also=_shipped(files))
        )

    def begin(self, store: Store, choose: Callable[[list[Cell]], Subset] | None = None) -> None:
        """Without `choose` it runs every cell that is neither ok nor dropped."""
        inventory, draft = self.engine.inventory, store.code_archive.with_suffix(".next")
        cells = _merge(store, self.files, self.engine.say)
        subset = choose(cells) if choose else None
        if self.sync:
            self.sync = freeze(inventory, self.sync, _shipped(self.files), self.engine.say, draft)
        tree = self.sync.tree if self.sync else None
        outputs = sorted({output for file in self.files for output in file.outputs})
        digest = tree.digest if tree else None
        header: PlanHeader = {
            "round": store.round + 1,
            "engine": self.engine.settings,
            "configs": {file.path: position for position, file in enumerate(self.files)},
            "recipes": [file.settings for file in self.files],
            "shipped": _shipped(self.files),
            "outputs": outputs,
            "digest": digest,
            "copy": copy_name(digest, outputs, store.round + 1),
            "code": describe_code(inventory, tree, [file.path for file in self.files]),
        }
        if subset:
            header["only"] = sorted({*subset.chosen, *subset.under_way})
        if store.round:
            _point_out_changes(store, header, self.engine.say)
        # Removed first, so that no crash leaves one round's plan with another's code.
        store.code_archive.unlink(missing_ok=True)
        history = [
            *store.run.info.get("rounds", []),
            {"began": time.time(), "engine": self.engine.settings, **header["code"]},
        ]
        store.run.update(
            finished=False, state=None, published=None, configs=list(header["configs"]), rounds=history
        )
        store.begin_round(header, cells)
        if self.sync:
            draft.replace(store.code_archive)
            self.sync.use_archive(StoredArchive(store.code_archive))
        else:
            write_json(str(store.found_code), FoundCode(round=store.round, node=None, hashes={}))
        if subset:
            store.dropped.remove(subset.chosen)
        if subset or store.dropped.cells:
            _say_what_is_left(store, subset, self.engine.say)


def _say_what_is_left(store: Store, subset: Subset | None, say: Say) -> None:
    if subset and (others := sum(map(store.is_open, set(subset.under_way) - set(subset.chosen)))):
        say(f"The run is still going, so {others:,} other cells go on too.")
    left = [
        number
        for number, cell in enumerate(store.cells)
        if not (cell.retired or store.is_open(number) or store.state_of(number) == "ok")
    ]
    if left:
        has_dropped = not store.dropped.cells.isdisjoint(left)
        hint = " Dropped cells run only when resume --cell or --where chooses them." if has_dropped else ""
        say(f"Left as they are: {describe_states(store, left)}.{hint}")


def _shipped(files: list[SweepFile]) -> list[str]:
    """Sweep files that cells read go to the nodes even if they are ignored."""
    return [
        file.path
        for file in files
        if "config" in file.settings["names"] and file.given is None and not Path(file.path).is_absolute()
    ]


def _merge(store: Store, files: list[SweepFile], say: Say) -> list[Cell]:
    """Known cells keep their numbers and names. New ones follow them."""
    cells = list(store.cells)
    unseen = {cell.identity: number for number, cell in enumerate(cells)}
    namer = Namer()
    for cell in cells:
        namer.reserve(cell.name)
    for file in files:
        for cell in file.cells:
            number = unseen.pop(cell.identity, None) if unseen else None
            if number is None:
                cell.name = namer.name(cell.name)
                cells.append(cell)
                continue
            known = cells[number]
            if known.index != cell.index and "cell" in file.settings["names"] and "cell" not in cell.params:
                raise file.keys["command"].error(
                    f"uses {{cell}}, and the cell {known.name} of {file.path} has moved from index {known.index} "
                    f"to {cell.index}. Add new cells at the end, or start a new run."
                )
            cell.name, cells[number] = known.name, cell
    if len(cells) > MAX_CELLS:
        raise too_many(files[-1].keys.origin)
    gone = [cells[number] for number in unseen.values() if not cells[number].retired]
    for cell in gone:
        cell.retired = True
    if gone:
        say(
            f"{len(gone):,} of the run's cells are no longer in its files. Their rows are kept; they do not run."
        )
    if store.cells and len(cells) > len(store.cells):
        say(f"{len(cells) - len(store.cells):,} of the cells are new.")
    return cells


def _point_out_changes(store: Store, new: PlanHeader, say: Say) -> None:
    old = store.header
    mixed = "Cells that are ok keep their results; the others run with the new one."
    for path in new["configs"].keys() & old["configs"].keys():
        was, now = old["recipes"][old["configs"][path]], new["recipes"][new["configs"][path]]
        if any(was.get(key) != now.get(key) for key in ("command", "env", "cwd")):
            say(f"The command of {path} has changed since this run began. {mixed}")
    before, after = old["code"], new["code"]
    if before["fingerprint"] and after["fingerprint"] and before["fingerprint"] != after["fingerprint"]:
        moved = before["commit"] != after["commit"]
        commits = f" (commit {str(before['commit'])[:10]}, now {str(after['commit'])[:10]})" if moved else ""
        say(f"The code has changed since this run began{commits}. {mixed}")
