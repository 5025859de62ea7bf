"""The task that gives nodes back to their other users."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..reports.text import plural
from .console import say_failures
from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags


@task(Flag("undo", "Let the nodes start cells again.", bool), INVENTORY, NODES, JSON)
def drain(flags: Flags) -> int:
    """Let nodes finish their running cells, and give them no more."""
    from dataclasses import asdict

    def state(busy: int) -> str:
        if "undo" in flags:
            return "no longer drained"
        return f"drained, with {plural(busy, 'slot')} still busy" if busy else "drained, and idle"

    outcomes = flags.cluster.drain(undo="undo" in flags)
    lines = [f"{each.alias}: {state(each.busy)}" for each in outcomes if each.busy is not None]
    flags.answer({"nodes": [asdict(each) for each in outcomes]}, "\n".join(lines))
    errors = {each.alias: each.error for each in outcomes if each.error}
    say_failures(errors)
    return 1 if errors else 0
