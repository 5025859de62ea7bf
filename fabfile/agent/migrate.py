"""The nodes' half of the migration: what older releases stored there. runs/migrate.py is the controller's half.

Each file is brought up to date in memory as it is read, since an older release's pool may still be writing to it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any


def upgrade_event(event: list[Any]) -> list[Any]:
    """Brings an event of a journal up to date.

    To hand cells over from an older pool, version 0.2 wrote a drop with a third field, which only that pool obeyed,
    and wrapped the events that it must not see in `since`.
    """
    if event[0] == "since":
        return upgrade_event(event[2])
    return ["drop", []] if event[0] == "drop" and len(event) > 2 else event


def upgrade_manifest(stored: Any) -> Any:
    """Brings synced.json up to date. Releases up to 0.2 did not make the workdir private, and noted no mode."""
    return {"mode": None, **stored}


def upgrade_snapshot_record(stored: Any) -> Any:
    """Brings the record of a copy of the code up to date. Releases up to 0.2 did not keep the files' sizes."""
    return stored and {"sizes": [], **stored}


def made_workdir(workdir: str, mode: int | None, written: Mapping[str, bool]) -> bool:
    """Whether an older release made this workdir, and left it open. `mode` and `written` are from synced.json.

    It did not record that, so the workdir counts as its own if it holds nothing but what sync wrote.
    """
    if mode is not None or not written:
        return False
    return all(written.get(name) or name in (".fabfleet", "__pycache__") for name in os.listdir(workdir))


def places_of_copies(place: str) -> list[str]:
    """Where a launch's copies of the code lie: in `place`, or for 0.2 in the gang's folder above it."""
    return [place, os.path.dirname(place)]
