"""What scheduling needs to know of a cell."""

from __future__ import annotations

from typing import NamedTuple, Protocol


class Needs(NamedTuple):
    slots: int = 1
    gpus: float = 0
    """Below 1 it is a share of one device."""
    tags: tuple[str, ...] = ()
    memory: int = 0
    """In MiB."""


class Cell(Protocol):
    config: str
    cost: float
    needs: Needs
