"""What scheduling needs to know of a cell."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class Needs(NamedTuple):
    slots: int = 1
    gpus: int = 0
    tags: tuple[str, ...] = ()


class Cell(Protocol):
    config: str
    cost: float
    needs: Needs
