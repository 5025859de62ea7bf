"""Measuring the link from one node to another."""

from __future__ import annotations

from typing import TypedDict

from ..request import Request


class Measurement(TypedDict, total=False):
    """Both figures, or an error."""

    latency_ms: float
    throughput_mbit: float
    error: str


class Listen(Request[int]):
    """Serves callers that know `token`, until the login ends. The reply is the port."""

    address: str
    token: str


class MeasureLink(Request[Measurement]):
    address: str
    port: int
    token: str
