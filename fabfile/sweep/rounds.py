"""Begins a round of a sweep: the first with `scatter`, and another with each `resume`."""

import time
from dataclasses import dataclass
from pathlib import Path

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
from .store import Store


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

    def begin(self, store: Store) -> None:
        inventory, draft = self.engine.inventory, store.code_archive.with_suffix(".next")
        cells = _merge(store, self.files, self.engine.say)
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
