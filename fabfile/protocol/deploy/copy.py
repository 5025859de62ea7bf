"""`put` and `get`. A path that a user gave starts at the workdir, unless it begins with `/` or `~`."""

from __future__ import annotations

from typing import TypedDict

from ...common.copy_source import Entry, Listing, Present
from ..request import Request, StreamingRequest


class PutPlan(TypedDict):
    path: str
    present: dict[str, Present]


class BeginPut(Request[PutPlan]):
    """The destination stays locked until ReceiveFiles has ended."""

    dest: str
    name: str
    """The source's own name, for a destination that is the folder to put it in."""
    entries: dict[str, Entry]


class ReceiveFiles(Request[None]):
    """The frames of common/copy_source.py follow, as a stream."""


class ListedSource(TypedDict):
    path: str
    listing: Listing


class ListSource(Request[ListedSource]):
    src: str


class SendFiles(StreamingRequest[None, bytes]):
    path: str
    files: list[str]
    present: dict[str, Present]
