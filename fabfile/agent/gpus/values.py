"""Numbers as the GPU tools print them: with or without a unit, or as N/A in several spellings."""

from __future__ import annotations

import re
from typing import Protocol

# AMD's tools write MB for 2**20 bytes.
_BYTES = {"B": 1, "KB": 2**10, "KIB": 2**10, "MB": 2**20, "MIB": 2**20, "GB": 2**30, "GIB": 2**30}
_QUANTITY = re.compile(r"\s*(\d+(?:\.\d+)?)\s*([A-Za-z%]*)\s*")


class Ask(Protocol):
    def __call__(self, *argv: str) -> str:
        """What a tool prints."""


def _split(given: object) -> tuple[float, str] | None:
    text = f"{given.get('value')} {given.get('unit', '')}" if isinstance(given, dict) else str(given)
    match = _QUANTITY.fullmatch(text)
    return (float(match[1]), match[2].upper()) if match else None


def percent(given: object) -> int | None:
    quantity = _split(given)
    return round(quantity[0]) if quantity else None


def megabytes(given: object, usual_unit: str = "MIB") -> int | None:
    quantity = _split(given)
    factor = _BYTES.get(quantity[1] or usual_unit) if quantity else None
    return round(quantity[0] * factor / 1e6) if quantity and factor else None
