"""The round's cells as the controller has packed them, so that a peer can queue any by its number."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable
from typing import Any

from ...protocol.peers.daemon import CELLS_A_BLOCK
from ...protocol.sweep.journal import QueuedCell, read_queued_cell
from ...scheduling.cells import Needs


class _Cell:
    __slots__ = ("config", "cost", "needs")

    def __init__(self, config: str, cost: float, needs: Needs) -> None:
        self.config, self.cost, self.needs = config, cost, needs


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

    def for_scheduling(self) -> list[_Cell]:
        """Cells that are alike share their parts, which keeps a long list small."""
        cells, unwanted = [], _Cell("", 0, Needs())
        shapes: dict[str, tuple[str, Needs]] = {}
        for at in range(len(self._blocks)):
            alike: dict[tuple[str, float], _Cell] = {}
            for entry in self._block(at):
                if not entry:
                    cells.append(unwanted)
                    continue
                queued = read_queued_cell(entry[1])
                if (shape := f"{queued.config}{entry[0]}") not in shapes:
                    fields: list[Any] = [tuple(each) if isinstance(each, list) else each for each in entry[0]]
                    shapes[shape] = str(queued.config), Needs(*fields)
                config, needs = shapes[shape]
                cells.append(alike.setdefault((shape, queued.cost), _Cell(config, queued.cost, needs)))
        return cells
