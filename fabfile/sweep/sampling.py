"""A sweep's `sample`: parameters that are drawn from ranges.

`resume` knows a cell by its parameters, so a draw must never change. That rules out `random`, whose methods
change between Pythons, and `math`, whose last digit differs between platforms. Everything here is SHA-256,
whole numbers, and decimal arithmetic, which is rounded correctly by its standard.
"""

import decimal
import hashlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ..config.value import Value
from .cells import canonical

SAMPLE_KEYS = ("count", "ranges", "method", "seed", "digits")
RANGE_KINDS = ("uniform", "log_uniform", "integer", "choice")
_MAX_HALTON_RANGES = 100
_MAX_INTEGER = 2**53 - 1
_RESOLUTION = 2**64
# Every field is given, since a program may have changed the module's defaults.
_ARITHMETIC = decimal.Context(
    prec=34, rounding=decimal.ROUND_HALF_EVEN, Emin=-9999, Emax=9999, capitals=1, clamp=0, flags=[], traps=[]
)

Fractions = tuple[list[int], int]
"""Points from 0 to below 1, as numerators and their common denominator."""


@dataclass(frozen=True)
class Range:
    kind: str
    values: list[Any]
    """The choices, or the two bounds."""

    def at(self, points: Fractions, digits: int) -> list[Any]:
        numerators, denominator = points
        if self.kind == "choice":
            return [self.values[each * len(self.values) // denominator] for each in numerators]
        low, high = self.values
        if self.kind == "integer":
            return [low + each * (high - low + 1) // denominator for each in numerators]
        with decimal.localcontext(_ARITHMETIC):
            # Rounding may pass a bound that has more digits. Adding 0.0 turns -0.0 into 0.0.
            return [min(max(float(each), low), high) + 0.0 for each in self._reals(points, digits)]

    def _reals(self, points: Fractions, digits: int) -> Iterator[Decimal]:
        """The digits count from the range's width, so that a narrow range has as many values as a wide one."""
        numerators, denominator = points
        low, high = (Decimal(repr(bound)) for bound in self.values)
        width, log_ratio = high - low, (high / low).ln() if self.kind == "log_uniform" else None
        for numerator in numerators:
            share = Decimal(numerator) / denominator
            if log_ratio is None:
                value, leading = low + share * width, width.adjusted()
            else:
                value = low * (share * log_ratio).exp()
                leading = min(value.adjusted(), width.adjusted())
            yield value.quantize(Decimal(1).scaleb(leading + 1 - digits))


class Sample:
    def __init__(self, origin: Value) -> None:
        keys = origin.section(SAMPLE_KEYS)
        self.count = keys.required("count").count()
        self.ranges = {name: _read_range(value) for name, value in keys.required("ranges").entries().items()}
        self._is_halton = "method" in keys and keys["method"].choice(["random", "halton"]) == "halton"
        self._seed = keys.read("seed", lambda value: value.integer(0, _MAX_INTEGER), 0)
        self._digits = keys.read("digits", lambda value: value.integer(1, 15), 5)
        if not self.ranges:
            raise keys["ranges"].error("names no parameter")
        if self._is_halton and len(self.ranges) > _MAX_HALTON_RANGES:
            raise keys["method"].error(f"halton takes at most {_MAX_HALTON_RANGES} ranges. Use random.")

    def draws(self) -> list[dict[str, Any]]:
        columns = [
            each.at(self._halton(name, base) if self._is_halton else self._random(name), self._digits)
            for (name, each), base in zip(self.ranges.items(), _primes(), strict=False)
        ]
        return [dict(zip(self.ranges, draw, strict=True)) for draw in zip(*columns, strict=True)]

    def _random(self, name: str) -> Fractions:
        stream = canonical([self._seed, name])
        return [_hash(f"{stream}{number}") for number in range(self.count)], _RESOLUTION

    def _halton(self, name: str, base: int) -> Fractions:
        """A draw's number has its digits in `base` mirrored behind the point, and each place's digits shuffled."""
        places = next(places for places in itertools.count(1) if base**places >= _RESOLUTION)
        numerators = [0]
        for place in range(places):
            stream = canonical([self._seed, name, place])
            shuffled = sorted(range(base), key=lambda digit: _hash(f"{stream}{digit}"))
            used = shuffled[: (self.count - 1) // len(numerators) + 1]
            numerators = [each * base + digit for digit in used for each in numerators][: self.count]
        return numerators, base**places


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], "big")


def _primes() -> Iterator[int]:
    return (n for n in itertools.count(2) if all(n % factor for factor in range(2, math.isqrt(n) + 1)))


def _read_range(origin: Value) -> Range:
    # A bare [0, 1] could mean two choices or two bounds, so the kind is always written.
    keys = origin.section(RANGE_KINDS) if isinstance(origin.data, dict) else {}
    if len(keys) != 1:
        raise origin.error(f"expected one of {', '.join(RANGE_KINDS)}, as in {{uniform: [0, 1]}}")
    ((kind, given),) = keys.items()
    if kind == "choice":
        if not isinstance(given.data, list) or not (choices := given.plain()):
            raise given.error("expected a list of one or more values")
        return Range(kind, choices)
    if len(given.items()) != 2:
        raise given.error("expected two bounds, as [low, high]")
    low, high = (_read_bound(kind, bound) for bound in given.items())
    if low > high:
        raise given.error(f"expected [low, high], but {low} is above {high}")
    if low == high and kind != "integer":
        raise given.error(f"both bounds are {low}. Put a fixed value in params.")
    return Range(kind, [low, high])


def _read_bound(kind: str, bound: Value) -> float:
    if kind == "integer":
        return bound.integer(-_MAX_INTEGER, _MAX_INTEGER)
    return bound.positive() if kind == "log_uniform" else bound.number()
