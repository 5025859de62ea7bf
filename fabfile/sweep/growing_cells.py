"""The cells of an executor's run, as another process sees them."""

from collections.abc import Callable
from typing import Any

from .cells import Cell


class GrowingCells(list[Cell]):
    """A record or a node may name a call that was added since the plan was read. The plan is then read again."""

    def __init__(self, cells: list[Cell], read: Callable[[], list[Cell]]) -> None:
        super().__init__(cells)
        self._read = read

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, int) and number >= len(self):
            self.extend(self._read()[len(self) :])
        return super().__getitem__(number)
