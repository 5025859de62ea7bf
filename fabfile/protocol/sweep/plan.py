"""What the controller stores about a sweep, beside the attempts' records."""

from __future__ import annotations

from typing import Any, TypedDict

from .journal import FileSettings


class CodeVersion(TypedDict):
    commit: str | None
    dirty: bool | None
    fingerprint: str | None


class _Subset(TypedDict, total=False):
    only: list[int]
    """The cells that the round runs, if `resume` chose some."""


class PlanHeader(_Subset):
    """The first line of plan.jsonl."""

    round: int
    engine: dict[str, Any]
    """The engine's name, the choice of nodes, and whatever that engine adds."""
    configs: dict[str, int]
    """By sweep file, its position in `recipes`."""
    recipes: list[FileSettings]
    shipped: list[str]
    """Files that go to the nodes even if they are ignored."""
    outputs: list[str]
    digest: str | None
    """It identifies the synced files, and is None under --no-sync."""
    copy: str
    """The name of the folder that holds the round's code on each node."""
    code: CodeVersion


class FoundCode(TypedDict):
    """What a round under --no-sync runs: the files of the first node that was ready."""

    round: int
    node: str | None
    """None until a node has been asked."""
    hashes: dict[str, str]


class Withdrawal(TypedDict):
    """A line of records.jsonl which says that a failure no longer counts, because its node was at fault."""

    void: str
    """The attempt's id."""
    cell: int
