"""What the controller and the agent tell each other before the first request."""

from __future__ import annotations

from typing import TypedDict


class NodeSettings(TypedDict):
    alias: str
    workdir: str
    python: str
    env: dict[str, str]


class Hello(TypedDict):
    python: str
    workdir: str
    cores: int
    has_python: bool
    """True if the agent itself runs under the node's `python`. False leaves the question open."""
