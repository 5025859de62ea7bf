"""One member's part in a rented job, and the records that it keeps in the job's folder."""

from __future__ import annotations

from typing import Final, Literal, TypedDict

FORMAT = 1

State = Literal["not started", "running", "ended", "stopped"]
NEW: Final = "not started"
RUNNING: Final = "running"
ENDED: Final = "ended"
STOPPED: Final = "stopped"


class Job(TypedDict):
    """It holds no secret."""

    id: str
    index: int
    runtime: str
    image: str
    url: str
    sha256: str
    max_bytes: int
    user_agent: str
    entry: str
    env: dict[str, str]
    token_variable: str
    start_timeout: float
    stop_timeout: float
    settle: float


class MemberRecord(TypedDict, total=False):
    """.fabfleet/node-INDEX.json"""

    format: int
    runtime: str | None
    """The runtime that a start of ours used."""
    stopped: bool
    """Whether teardown has been here."""


class ExitRecord(TypedDict):
    """.fabfleet/node-INDEX.exit.json, for an entry that ran as a plain process."""

    format: int
    exit_code: int
