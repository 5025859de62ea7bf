"""Decides which of a pool's queued cells starts next, and what the pool waits for."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from typing import Any

from ...protocol.resources import Holding, NodeSize
from ...protocol.sweep.journal import RoundSettings
from ...scheduling.allocate import Allocation
from ..account import room_for, wish_for
from ..reservations import Entry, Reservation, wake
from .journal import Journal


class Admission:
    def __init__(self, journal: Journal) -> None:
        self.wish: list[Any] | None = None
        """What the next cell waits for, and since when."""
        self._journal = journal
        self._sized: tuple[RoundSettings, NodeSize] | None = None
        self._overtaken = 0

    @property
    def node(self) -> NodeSize:
        """The part of the latest round's settings that other owners need."""
        settings = self._journal.latest_round
        if not self._sized or self._sized[0] is not settings:
            size: Any = {key: value for key, value in settings.items() if key in NodeSize.__annotations__}
            self._sized = settings, size
        return self._sized[1]

    def next(self, held: Sequence[Holding], others: Sequence[Entry]) -> tuple[int, Allocation] | None:
        """The offset in the journal of a cell that may start now, and what it gets."""
        heads = self._journal.heads()
        if not heads:
            self.wish = None
            return None
        since = self.wish[0] if self.wish else time.time()
        room = room_for(self.node, held, others, since, folder=self._journal.folder)
        # Small cells fill the memory that a big one waits for, but only so often.
        allocation = room.allocate(
            (head[2] for head in heads), fill_gaps=self._overtaken < self.node["slots"]
        )
        if not allocation:
            self.wish = wish_for(heads[0][2], since)
            return None
        if allocation.choice == 0:
            self.wish, self._overtaken = None, 0
        else:
            self._overtaken += 1
        return heads[allocation.choice][1], allocation

    def publish(
        self, entry: Reservation, held: list[Holding], others: Sequence[Entry], *, halted: bool
    ) -> None:
        """Tells the other owners what the pool holds and waits for, if that has changed."""
        if halted:
            self.wish = None
        if (held, self.wish) != (entry.fields["held"], entry.fields.get("wish")):
            with contextlib.suppress(OSError):
                entry.update(held=held, wish=self.wish, node=self.node)
            for other in others:
                if other.get("wish"):
                    wake(other)
