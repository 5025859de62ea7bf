"""The cells that `stop --cell` and `stop --where` have taken out of a sweep."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ..common.files import flush
from ..common.wire import write_all


class Dropped:
    """An append-only file of {"drop": cells} and {"keep": cells}. It takes no lock, so it works beside a controller."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.cells: set[int] = set()
        self.end = 0
        self.catch_up()

    def catch_up(self) -> set[int]:
        """Reads what other processes have added, and returns the cells that this drops."""
        try:
            if os.stat(self._path).st_size <= self.end:
                return set()
            with self._path.open("rb") as file:
                file.seek(self.end)
                *lines, _ = file.read().split(b"\n")
        except FileNotFoundError:
            return set()
        before = set(self.cells)
        for line in lines:
            self.end += len(line) + 1
            try:
                change = json.loads(line)
            except ValueError:  # it is empty, or a power cut left it
                continue
            self.cells.update(change.get("drop", ()))
            self.cells.difference_update(change.get("keep", ()))
        return self.cells - before

    def add(self, cells: Iterable[int]) -> None:
        self._append("drop", cells)

    def remove(self, cells: Iterable[int]) -> None:
        self._append("keep", self.cells.intersection(cells))

    def _append(self, change: str, cells: Iterable[int]) -> None:
        if not (numbers := sorted(cells)):
            return
        fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:
            # The first newline ends a line that was torn.
            write_all(fd, f"\n{json.dumps({change: numbers})}\n".encode())
            flush(fd)
        finally:
            os.close(fd)
        self.catch_up()
