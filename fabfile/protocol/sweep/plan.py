"""What the controller stores about a sweep, beside the attempts' records."""

from __future__ import annotations

from typing import Any, TypedDict

from .journal import FileSettings


class CodeVersion(TypedDict):
    commit: str | None
    dirty: bool | None
    fingerprint: str | None


class SeedRule(TypedDict, total=False):
    """A sweep file's `seed_by` and `seed`."""

    by: list[str]
    stream: int


class RoundFacts(TypedDict):
    """What a row says about the round that made it."""

    code: CodeVersion
    environment: str | None
    seeds: dict[str, SeedRule]
    paths: dict[str, str]
    """For each sweep file that has been renamed since, the path that it had then."""


class _Subset(TypedDict, total=False):
    earlier: list[RoundFacts]
    """The rounds before this one. Version 0.1 did not keep them."""
    seeds: dict[str, SeedRule]
    inputs: dict[str, list[str]]
    """Like `seeds`, by sweep file."""
    pruned: list[int]
    """The cells whose rows `resume --prune` has moved out of the results."""
    environment: str
    """The content id of `project.environment`."""
    lock: str
    """The path of its lock, in the run's folder."""
    max_failures: int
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
