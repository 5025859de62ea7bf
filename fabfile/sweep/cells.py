"""A cell, its identity, and its name."""

import hashlib
import json
import re
import unicodedata
from dataclasses import dataclass
from typing import Any

from ..config.placeholders import as_text
from ..scheduling.cells import Needs

MAX_CELLS = 1_000_000
_MAX_NAME_BYTES = 120

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


@dataclass(slots=True)
class Cell:
    config: str
    index: int
    params: dict[str, Any]
    occurrence: int
    name: str
    cost: float
    needs: Needs
    retired: bool = False
    """No longer in its file. It keeps its row, if it has one, and is not run."""

    @property
    def identity(self) -> tuple[str, str, int]:
        return self.config, canonical(self.params), self.occurrence

    @property
    def seed(self) -> int:
        digest = hashlib.sha256(f"{canonical(self.params)}#{self.occurrence}".encode()).digest()
        return int.from_bytes(digest[:4], "big") >> 1

    def value(self, name: str) -> str:
        """A parameter, or else a built-in that the controller knows."""
        if name in self.params:
            return as_text(self.params[name])
        return str(self.index if name == "cell" else getattr(self, name))


class Namer:
    """Gives names that are safe as file names, and differ even where letter case is ignored."""

    def __init__(self) -> None:
        self._copies: dict[str, int] = {}

    def reserve(self, name: str) -> None:
        self._copies.setdefault(name.casefold(), 1)

    def name(self, wish: str) -> str:
        stem = re.sub(r"[^\w.+=,-]+", "_", unicodedata.normalize("NFKC", wish)).lstrip(".+=-")
        stem = stem.encode()[:_MAX_NAME_BYTES].decode(errors="ignore").rstrip(".") or "cell"
        name = stem
        while name.casefold() in self._copies:
            self._copies[stem.casefold()] += 1
            name = f"{stem}-{self._copies[stem.casefold()]}"
        self.reserve(name)
        return name
