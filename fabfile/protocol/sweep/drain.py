"""Keeps further cells off a node."""

from __future__ import annotations

from ..request import Request


class SetDrained(Request[int]):
    """Returns how many slots are still busy there."""

    drained: bool
