"""The round's cells as the controller has packed them, so that a peer can queue any by its number."""

from __future__ import annotations

import json
import os
import zlib
from array import array
from collections.abc import Iterable, Sequence
from typing import Any

from ...protocol.peers.daemon import CELLS_A_BLOCK
from ...protocol.sweep.journal import QueuedCell, read_queued_cell
from ...scheduling.cells import Cell, Needs


class _Cell:
    __slots__ = ("config", "cost", "needs")

    def __init__(self, config: str, cost: float, needs: Needs) -> None:
        self.config, self.cost, self.needs = config, cost, needs


class _CompactCells(Sequence[_Cell]):
    """It makes a cell each time that one is asked for, and so needs 16 bytes for each."""

    def __init__(self) -> None:
        self.costs = array("d")
        self.shapes: list[tuple[str, Needs]] = []

    def __len__(self) -> int:
        return len(self.costs)

    def __getitem__(self, number: Any) -> Any:
        config, needs = self.shapes[number]
        return _Cell(config, self.costs[number], needs)


class CellList:
    """The cells stay on disk, and are read a block at a time."""

    def __init__(self, path: str) -> None:
        self._fd = os.open(path, os.O_RDONLY)
        self._blocks: list[tuple[int, int]] = []
        offset = 0
        while size := int.from_bytes(os.pread(self._fd, 4, offset), "big"):
            self._blocks.append((size, offset + 4))
            offset += 4 + size

    def _block(self, number: int) -> list[Any]:
        cells: list[Any] = json.loads(zlib.decompress(os.pread(self._fd, *self._blocks[number])))
        return cells

    def queued(self, numbers: Iterable[int]) -> list[QueuedCell]:
        """Numbers that are not in the plan are passed over."""
        wanted: dict[int, list[int]] = {}
        for number in numbers:
            wanted.setdefault(number // CELLS_A_BLOCK, []).append(number % CELLS_A_BLOCK)
        found = []
        for at in sorted(wanted.keys() & range(len(self._blocks))):
            block = self._block(at)
            found += [read_queued_cell(block[n][1]) for n in wanted[at] if n < len(block) and block[n]]
        return found

    def for_scheduling(self) -> Sequence[Cell]:
        cells = _CompactCells()
        shapes = {"": ("", Needs())}
        for at in range(len(self._blocks)):
            for entry in self._block(at):
                queued = read_queued_cell(entry[1]) if entry else None
                shape = f"{queued.config}{entry[0]}" if queued else ""
                if queued and shape not in shapes:
                    fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in entry[0]]
                    shapes[shape] = str(queued.config), Needs(*fields)
                cells.costs.append(queued.cost if queued else 0)
                cells.shapes.append(shapes[shape])
        return cells
