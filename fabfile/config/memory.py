"""Amounts of memory, such as 500M or 4G. Every unit is a power of 1,024, as it is for Slurm."""

import math
import re

from .value import Value

SIZE = r"(\d{1,12}(?:\.\d*)?|\.\d+) *([kmgt])(?:i?b)?"
"""Match it without regard to case."""
_MEBIBYTES = {"k": 1 / 1024, "m": 1, "g": 1024, "t": 1024**2}


def mebibytes(number: str, unit: str) -> float:
    return float(number) * _MEBIBYTES[unit.lower()]


def parse_memory(text: str) -> float | None:
    match = re.fullmatch(SIZE, text.strip(), re.IGNORECASE)
    return mebibytes(*match.groups()) if match else None


def read_memory(value: Value) -> int:
    """In MiB."""
    if not (amount := parse_memory(value.text())):
        raise value.error(f"expected an amount with its unit, such as 500M or 4G, found {value.text()!r}")
    return math.ceil(amount)
