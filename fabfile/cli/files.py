"""Tasks that move files."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..reports.text import size, table
from .console import say, say_failures
from .task import INVENTORY, JSON, NODES, Flag, task

if TYPE_CHECKING:
    from .flags import Flags

_LEFT_OUT_SHOWN = 12


@task(INVENTORY, NODES, Flag("force", "Run project.setup now, even under a running sweep.", bool), JSON)
def sync(flags: Flags) -> int:
    """Mirror the project to the nodes, and run project.setup where it is due."""
    from dataclasses import asdict

    from ..deploy.sync import describe_left_out

    done = flags.cluster.sync(**flags.arguments())
    errors, left_out = done.node_errors, done.left_out
    rows = [
        [alias, r.sent, size(r.bytes), r.removed, "ran" if r.setup_ran else ""]
        for alias, r in done.nodes.items()
        if alias not in errors
    ]
    text = table(["node", "files sent", "size", "removed", "setup"], rows) if rows else ""
    nodes = [
        {"alias": alias, "error": errors.get(alias)} | asdict(report) for alias, report in done.nodes.items()
    ]
    flags.answer({"nodes": nodes, "left_out": left_out}, text)
    if left_out:
        say(describe_left_out(left_out, _LEFT_OUT_SHOWN))
    say_failures(errors)
    return 1 if errors else 0
