"""Asks a node about its Dask, before a cluster is started there."""

from __future__ import annotations

from ..request import Request


class GetDaskVersion(Request["str | None"]):
    """The version of `distributed` that the node's `python` has, or None if it has none."""
