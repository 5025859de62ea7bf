"""The frames in which finished attempts and output files travel to the controller."""

from __future__ import annotations

from typing import Literal, Optional, Union

from .journal import AttemptRecord, Cursor

LOG_NAME = "fabfleet.log"

KnownOutputs = dict[str, str]
"""The signatures of the output files that the controller has, by "copy/path"."""
BundleListing = dict[str, list[tuple[str, int, int]]]
"""By attempt, the name, mode and size of each file."""

Folder = tuple[Literal["folder"], str]
Link = tuple[Literal["link"], str, str]
"""A path and its target."""
File = tuple[Literal["file"], str, int]
"""A path and its mode. Frames of bytes follow, and the last of them is empty."""
Output = tuple[Literal["output"], str, str, str]
"""The file that was just sent as "output" is one of `outputs`: its copy of the code, path and signature."""
Bundle = tuple[Literal["bundle"], BundleListing]
"""Attempts that have only a few small files. All their bytes follow in one frame."""
Attempts = tuple[Literal["attempts"], Optional[str], list[AttemptRecord], Cursor]
"""A journal's name, records whose files have all been sent, and how far the journal has been read."""

DeliveryFrame = Union[Folder, Link, File, Output, Bundle, Attempts]
